"""One build from start to end: wait for the dataset, decide, claim, tokenize, finish."""

import contextlib
import errno
import functools
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tokenreel.builder.access import Access
from tokenreel.builder.encode.vocabulary import Examined, examine, warm_up
from tokenreel.builder.fields import FieldTypes
from tokenreel.builder.progress import Control, Observer, Stopped
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.report import Report, make_report
from tokenreel.builder.resume import older
from tokenreel.builder.resume.compare import check_first_records, holds_tokens
from tokenreel.builder.resume.decision import Action, Survey, Surveyor, decide
from tokenreel.builder.resume.existing import Turns
from tokenreel.builder.resume.lease import heartbeat
from tokenreel.builder.resume.mirror import Mirror
from tokenreel.builder.resume.opening import opening_record
from tokenreel.builder.resume.refill import refilled
from tokenreel.builder.schedule.cluster import Cluster
from tokenreel.builder.schedule.context import BuildContext
from tokenreel.builder.schedule.loop import Schedule
from tokenreel.builder.slow_library import slow_library
from tokenreel.errors import BuildError, MismatchError, TokenreelError, UsageError, require
from tokenreel.pool import Pool, usable_cores
from tokenreel.scheduler import running
from tokenreel.store.fields import kinds_by_name
from tokenreel.store.manifest import Manifest, Note
from tokenreel.store.records import record_numbers
from tokenreel.store.snapshot import Snapshot
from tokenreel.store.writer import Superseded, Writer
from tokenreel.wording import file_name


class Resources(NamedTuple):
    """What a build may use. None of this affects its content."""

    workers: int | None = None
    scheduler: str | None = None
    store: str | None = None


class Job(NamedTuple):
    recipe: Recipe
    base: Path  # what the recipe's relative paths start from
    out: Path | str  # a folder, or a bucket's URL
    resources: Resources = Resources()
    force: bool = False
    access: Access = Access()
    command: str = ""  # that carries it on, for `info` to show


def run_build(job: Job, observer: Observer, control: Control) -> Report:
    workers, scheduler, store = job.resources
    if workers is not None and workers < 1:
        raise UsageError(f"there cannot be {workers} workers. Use 1 or more.")
    if workers and scheduler:
        raise UsageError("a Dask cluster has its own workers. Leave out --workers.")
    require(
        not (job.force and job.recipe.append),
        "--append keeps the dataset, and --force deletes it. Give one.",
    )
    if isinstance(job.out, Path):
        return _build_in(job.out, job, observer, control)
    if store:
        raise UsageError("a build into a bucket is already stored. Leave out --store.")
    with tempfile.TemporaryDirectory(prefix="tokenreel-") as folder:  # for all but the shards
        try:
            return replace(_build_in(Path(folder), job, observer, control), path=job.out)
        except TokenreelError as error:
            raise type(error)(str(error).replace(folder, job.out)) from None


def _build_in(root: Path, job: Job, observer: Observer, control: Control) -> Report:
    if root.resolve() == Path("/"):
        raise UsageError("the output cannot be /. Name a folder for the dataset.")
    if root.exists() and not root.is_dir():
        raise UsageError(f"the output {root} is a file. Name a folder for the dataset.")
    try:
        with contextlib.closing(_Run(root, job, observer, control)) as run:
            return run.until_done()
    except Stopped:
        raise BuildError("the build was cancelled. The same command carries on.") from None
    except OSError as error:
        raise _unwritable(root, error) from None


class _Run:
    def __init__(self, root: Path, job: Job, observer: Observer, control: Control) -> None:
        self._root = root
        self._job = job
        self._observer = observer
        self._control = control
        self._note_once = functools.cache(observer.note)
        self._warnings: dict[str, None] = {}
        self._bucket = job.out if isinstance(job.out, str) else None
        outs = [job.out, *filter(None, [job.resources.store])]
        self._surveyor = Surveyor(job.recipe, job.base, outs, job.access)
        self._turns = Turns(root, job.recipe, job.force, observer, control)
        self._mirror = Mirror(root, self._bucket, job.resources.store, self._note_once)

    def until_done(self) -> Report:
        """Whenever another builder overtakes this one, it waits and decides again."""
        if self._job.resources.store:
            self._turns.wait()  # refuses a folder that holds something else
        if not self._turns.force or self._job.recipe.frozen:
            self._mirror.restore(self._stored_differences)
        cached = True
        while True:
            last, survey, action = self._decide()
            cached = cached and action is Action.KEEP
            try:
                self._act(action, last, survey)
            except Superseded:
                self._turns.overtaken = True
                continue
            if action is not Action.ADD_FIELDS:
                break
        self._mirror.finish()
        snapshot = Snapshot.open(self._root, self._mirror.policy)
        return make_report(snapshot, survey.recipe, cached, list(self._warnings))

    def close(self) -> None:
        self._mirror.close()

    def _decide(self) -> tuple[int, Survey, Action]:
        last, old = self._turns.wait()
        if old:
            Snapshot.open(self._root, self._mirror.policy).check_sizes()
        survey = self._surveyor.survey(self._root, old)
        for note in survey.listing.notes():
            self._note_once(note)
        action = decide(self._root, survey)
        misread = [older.warning(survey.comparison.misread)] if survey.comparison.misread else []
        listing = survey.listing
        for warning in (
            *listing.warnings,
            *listing.objections,
            *survey.comparison.warnings,
            *misread,
        ):
            self._warn(warning, at_once=action is not Action.KEEP)
        return last, survey, action

    def _act(self, action: Action, last: int, survey: Survey) -> None:
        if action is Action.KEEP:
            self._tidy(last, survey)
        elif action is Action.ADD_FIELDS:
            self._add_fields(last, survey)
        else:
            with self._workers() as pool:
                if self._turns.force:
                    check_first_records(survey.recipe, survey.listing)  # before anything is deleted
                manifest = opening_record(survey, self._tokenizer(survey, pool), self._notes())
                self._write(last, manifest, survey, pool)

    def _warn(self, message: str, at_once: bool = True) -> None:
        self._warnings[message] = None
        if at_once:
            self._note_once(f"warning: {message}")

    def _add_fields(self, last: int, survey: Survey) -> None:
        assert survey.old
        workers, scheduler, _ = self._job.resources
        note = self._observer.note
        note("reading the inputs again for their fields")
        with running(scheduler, workers) as submit:
            dataset = str(self._job.out)
            manifest = refilled(
                self._root, dataset, survey.old, survey.recipe, survey.listing, submit, note
            )
        with contextlib.closing(Writer(self._root, last)) as writer:
            writer.claim(manifest, None)

    def _stored_differences(self, root: Path, stored: Manifest) -> list[str]:
        if stored.imported or stored.selection:
            return ["it was selected" if stored.selection else "it was imported"]
        if not holds_tokens(stored):
            return []
        return self._surveyor.survey(root, stored, reread="none").comparison.differences

    def _workers(self) -> Pool | Cluster:
        workers, scheduler, _ = self._job.resources
        return Cluster(scheduler, self._note_once) if scheduler else Pool(workers or usable_cores())

    def _notes(self) -> dict[Note, str]:
        store = self._job.resources.store or ""
        if store and "://" not in store:
            store = os.path.abspath(os.path.expanduser(store))
        folder = os.path.realpath(self._root) if store else ""
        notes: dict[Note, str] = {"command": self._job.command, "store": store, "folder": folder}
        return {name: file_name(text) for name, text in notes.items() if text}

    def _tokenizer(self, survey: Survey, pool: Pool | Cluster) -> Examined:
        old, recipe, vocabulary, listing, comparison = survey
        if isinstance(pool, Pool):
            examined = pool.submit(examine, vocabulary)
            for _ in range(min(pool.workers, 4) - 1):  # loading takes a moment: do it side by side
                pool.submit(warm_up, vocabulary)
            info, hidden = examined.result()
        else:
            info, hidden = examine(vocabulary)
        if comparison.work and info.library.startswith("tokenizers 0."):
            self._note_once(slow_library(info.library))
        if not old or not holds_tokens(old):
            return Examined(info, hidden)
        if comparison.work and info.library != old.tokenizer.library:
            raise MismatchError(
                f"{self._root} was tokenized by {old.tokenizer.library} and this is "
                f"{info.library}, which may give other ids. Install the same version, or rebuild "
                "with --force."
            )
        if hidden and older.began_by_0_1(old):
            older.check_specials(self._root, old, recipe, listing, hidden)
        special_ids = old.tokenizer.special_ids | info.special_ids
        return Examined(replace(old.tokenizer, special_ids=special_ids), hidden)

    def _write(self, last: int, manifest: Manifest, survey: Survey, pool: Pool | Cluster) -> None:
        with contextlib.closing(Writer(self._root, last)) as writer:
            context = BuildContext(
                recipe=survey.recipe,
                manifest=manifest,
                writer=writer,
                pool=pool,
                observer=self._observer,
                warn=self._warn,
                bucket=self._bucket,
                field_types=FieldTypes(
                    kinds_by_name(manifest.sources.values()), self._observer.note
                ),
            )
            schedule = Schedule(context, survey.comparison.work)
            claimed = False
            try:
                with heartbeat(writer.staging, lambda: schedule.progress):
                    writer.claim(manifest, survey.vocabulary.definition)
                    claimed = True
                    forced, self._turns.force = self._turns.force, False
                    with self._mirror.saving(forced), pool:
                        schedule.run(self._control)
                    writer.finish("complete")
            except BaseException as error:
                if isinstance(error, Exception) and writer.superseded:
                    raise Superseded from None
                if claimed:
                    self._record_stop(writer, error)
                raise

    def _record_stop(self, writer: Writer, error: BaseException) -> None:
        """Tell readers why nothing more is coming, if the disk allows."""
        with contextlib.suppress(OSError, Superseded, TokenreelError):
            writer.clear_units()
            if isinstance(error, KeyboardInterrupt) or self._control.cancelled:
                writer.finish("cancelled", "the build was cancelled.")
            elif isinstance(error, Exception) and not isinstance(error, Stopped | Superseded):
                cause = _unwritable(self._root, error) if isinstance(error, OSError) else error
                writer.finish("failed", str(cause) or repr(cause))
            self._mirror.save()

    def _tidy(self, last: int, survey: Survey) -> None:
        """Clear up after a builder that was killed just as it finished."""
        assert survey.old
        if len(record_numbers(self._root)) > 1 or (self._root / "staging").exists():
            with (
                contextlib.suppress(OSError, Superseded),
                contextlib.closing(Writer(self._root, last)) as writer,
            ):
                writer.claim(survey.old, None)


def _unwritable(root: Path, error: OSError) -> BuildError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Make room" if full else "Put that right"
    return BuildError(
        f"cannot write to {root}: {error.strerror or error}. {fix}; what was committed is kept, "
        "and the same command carries on."
    )
