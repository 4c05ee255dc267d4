"""One build from start to end: wait for the dataset, compare, claim, tokenize, finish."""

import contextlib
import errno
import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tokenreel.builder.access import Access
from tokenreel.builder.encode.vocabulary import describe, find_vocabulary, warm_up
from tokenreel.builder.fields import FieldTypes
from tokenreel.builder.inputs.listing import Listing
from tokenreel.builder.progress import Control, Observer, Stopped
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.report import Report, make_report
from tokenreel.builder.resume.compare import Comparison, check_first_records, compare, holds_tokens
from tokenreel.builder.resume.lease import Watcher, heartbeat
from tokenreel.builder.resume.mirror import Mirror
from tokenreel.builder.resume.refill import lacking_fields, refilled, with_kept_fields
from tokenreel.builder.schedule.cluster import Cluster
from tokenreel.builder.schedule.loop import Schedule
from tokenreel.builder.schedule.source import BuildContext
from tokenreel.errors import BuildError, DataError, MismatchError, TokenreelError, UsageError
from tokenreel.pool import Pool, usable_cores
from tokenreel.scheduler import running
from tokenreel.store.fields import kinds_by_name
from tokenreel.store.manifest import FORMAT, Build, Manifest, TokenizerInfo
from tokenreel.store.records import read_head, record_numbers
from tokenreel.store.shard import dtype_for
from tokenreel.store.snapshot import Snapshot
from tokenreel.store.writer import Superseded, Writer, foreign_files
from tokenreel.values import digest
from tokenreel.wording import listed

_SLOW_LIBRARY = (
    "{} is installed, which encodes about 30 times more slowly than tokenizers 1.0. transformers "
    "requires it, so for speed, build in an environment of its own: pip install '.[build]'"
)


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


def run_build(job: Job, observer: Observer, control: Control) -> Report:
    workers, scheduler, store = job.resources
    if workers is not None and workers < 1:
        raise UsageError(f"there cannot be {workers} workers. Use 1 or more.")
    if workers and scheduler:
        raise UsageError("a Dask cluster has its own workers. Leave out --workers.")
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
        return _Run(root, job, observer, control).until_done()
    except Stopped:
        raise BuildError("the build was cancelled. The same command carries on.") from None
    except OSError as error:
        raise _unwritable(root, error) from None


class _Run:
    def __init__(self, root: Path, job: Job, observer: Observer, control: Control) -> None:
        self._job, self._observer, self._control = job, observer, control
        self._root, self._recipe, self._force = root, job.recipe, job.force
        self._recipe_sha256 = digest(job.recipe.canonical())
        self._vocabulary = find_vocabulary(job.recipe, job.base, job.access)
        self._watcher = Watcher(root)
        self._note_once = functools.cache(observer.note)
        self._bucket = job.out if isinstance(job.out, str) else None
        self._mirror = Mirror(root, self._bucket, job.resources.store, self._note_once)
        self._listing: Listing | None = None
        self._overtaken = False  # another builder has written since this one started

    def until_done(self) -> Report:
        cached = True
        if self._job.resources.store:
            self._wait_for_turn()  # refuses a folder that holds something else
        if not self._force or self._recipe.frozen:
            self._mirror.restore(self._stored_differences)
        while True:
            last, old = self._wait_for_turn()
            listing = self._list(old)
            comparison = compare(self._root, old, self._recipe, self._vocabulary, listing)
            if comparison.differences:
                raise MismatchError(
                    f"{self._root} was built from something else: "
                    f"{listed(comparison.differences)}. Use another --out, or --force to rebuild."
                )
            self._recipe = with_kept_fields(self._job.recipe, old)
            if old and lacking_fields(old, self._recipe):
                cached = False
                self._add_fields(last, old, listing)
                continue
            same = old is not None and old.builds[-1].recipe_sha256 == self._recipe_sha256
            if old and same and old.status == "complete" and not comparison.work:
                if len(record_numbers(self._root)) > 1 or (self._root / "staging").exists():
                    self._tidy(last, old)
                break
            cached = False
            with contextlib.suppress(Superseded), self._workers() as pool:
                if self._force:
                    check_first_records(self._recipe, listing)  # before anything is deleted
                self._write(last, self._manifest(old, listing, comparison, pool), comparison, pool)
                break
            self._overtaken = True
        self._mirror.finish()
        return make_report(Snapshot.open(self._root, self._mirror.policy), self._recipe, cached)

    def _add_fields(self, last: int, old: Manifest, listing: Listing) -> None:
        workers, scheduler, _ = self._job.resources
        note = self._observer.note
        note("reading the inputs again for their fields")
        with contextlib.suppress(Superseded), running(scheduler, workers) as submit:
            dataset = str(self._job.out)
            manifest = refilled(self._root, dataset, old, self._recipe, listing, submit, note)
            with contextlib.closing(Writer(self._root, last)) as writer:
                writer.claim(manifest, None)

    def _stored_differences(self, root: Path, stored: Manifest) -> list[str]:
        if stored.imported or stored.selection:
            return ["it was selected" if stored.selection else "it was imported"]
        if not holds_tokens(stored):
            return []
        listing = self._list(stored)
        return compare(root, stored, self._recipe, self._vocabulary, listing, "none").differences

    def _workers(self) -> Pool | Cluster:
        workers, scheduler, _ = self._job.resources
        return Cluster(scheduler, self._note_once) if scheduler else Pool(workers or usable_cores())

    def _wait_for_turn(self) -> tuple[int, Manifest | None]:
        """The last record's number, and the manifest to go on from, once nobody else is writing."""
        while beat := self._watcher.live_writer(max(record_numbers(self._root), default=-1)):
            self._note_once(
                f"process {beat.process} on {beat.host} is building {self._root}. This one shows "
                "its progress, and takes over if it stops."
            )
            self._overtaken = True
            self._observer.progress(beat.progress)
            self._control.check(pause=0.25)
        numbers = record_numbers(self._root)
        if not numbers:
            others = list(foreign_files(self._root)) if self._root.exists() else []
            if others and not record_numbers(self._root):
                self._refuse_unless_forced(f"holds other things ({listed(others, most=3)})")
            return -1, None
        try:
            head = read_head(self._root)
        except (DataError, MismatchError):
            if not self._force or self._recipe.frozen:
                raise
            return numbers[-1], None
        if self._watcher.live_writer(head.number):
            return self._wait_for_turn()
        manifest = head.manifest
        if manifest.imported or manifest.selection:
            maker = "select" if manifest.selection else "import"
            self._refuse_unless_forced(f"was made by `tokenreel {maker}`")
        if not holds_tokens(manifest) and manifest.builds[-1].recipe_sha256 != self._recipe_sha256:
            return head.number, None
        if self._recipe.frozen and manifest.builds[-1].recipe_sha256 != self._recipe_sha256:
            self._refuse_unless_forced("was built from another recipe")
        if self._overtaken and manifest.builds[-1].recipe_sha256 == self._recipe_sha256:
            self._force = False  # that was the rebuild
        if self._force:
            return head.number, None
        Snapshot.open(self._root, self._mirror.policy).check_sizes()
        return head.number, manifest

    def _refuse_unless_forced(self, problem: str) -> None:
        if self._recipe.frozen:
            raise MismatchError(
                f"{self._root} {problem}, and a frozen recipe builds only into an empty folder or "
                "its own. Use another --out."
            )
        if not self._force:
            raise MismatchError(
                f"{self._root} {problem}. Use an empty folder, or --force to build beside them."
            )

    def _list(self, old: Manifest | None) -> Listing:
        pinned = old.builds[-1].revisions if old else {}
        if not self._listing or not pinned.items() <= self._listing.revisions.items():
            job = self._job
            outs = [job.out, *filter(None, [job.resources.store])]
            self._listing = Listing(self._recipe, job.base, outs, job.access, pinned)
            for reason, names in self._listing.passed_over.items():
                self._note_once(f"passed over {len(names):,} ({reason}): {listed(names, most=5)}")
            if names := self._listing.beside_records:
                self._note_once(
                    f"reading {len(names):,} text files beside record files: {listed(names)}"
                )
        return self._listing

    def _manifest(
        self, old: Manifest | None, listing: Listing, comparison: Comparison, pool: Pool | Cluster
    ) -> Manifest:
        """The record that opens this run."""
        tokenizer = self._tokenizer(old, pool, encodes=bool(comparison.work))
        masks = self._vocabulary.masks
        builds = list(old.builds) if old else []
        inputs = digest(
            [
                [name, feed, [(input.name, input.size, input.stamp) for input in found]]
                for name, feeds in sorted(listing.inputs.items())
                for feed, found in feeds.items()
            ]
        )
        latest = builds[-1] if old and old.status != "complete" else None
        if not latest or (latest.recipe_sha256, latest.inputs_sha256) != (
            self._recipe_sha256,
            inputs,
        ):
            before = builds[-1].id if builds else ""
            build = Build(
                id=digest(
                    [before, self._recipe_sha256, tokenizer, inputs, *([masks] if masks else [])]
                ),
                inputs_sha256=inputs,
                recipe=self._recipe.canonical(),
                recipe_sha256=self._recipe_sha256,
                sources=tuple(sorted(self._recipe.sources)),
                revisions=listing.revisions,
                weights=self._recipe.weights,
                budgets=self._recipe.budgets(),
            )
            builds.append(build)
        dtype = dtype_for(tokenizer.vocab_size)
        sources = comparison.sources
        manifest = Manifest(FORMAT, "building", "", dtype, tokenizer, tuple(builds), sources)
        return manifest.with_masks(masks)

    def _tokenizer(
        self, old: Manifest | None, pool: Pool | Cluster, encodes: bool
    ) -> TokenizerInfo:
        if isinstance(pool, Pool):
            described = pool.submit(describe, self._vocabulary)
            for _ in range(min(pool.workers, 4) - 1):  # loading takes a moment: do it side by side
                pool.submit(warm_up, self._vocabulary)
            info = described.result()
        else:
            info = describe(self._vocabulary)
        if encodes and info.library.startswith("tokenizers 0."):
            self._note_once(_SLOW_LIBRARY.format(info.library))
        if not old or not holds_tokens(old):
            return info
        if encodes and info.library != old.tokenizer.library:
            raise MismatchError(
                f"{self._root} was tokenized by {old.tokenizer.library} and this is "
                f"{info.library}, which may give other ids. Install the same version, or rebuild "
                "with --force."
            )
        return replace(old.tokenizer, special_ids=old.tokenizer.special_ids | info.special_ids)

    def _write(
        self, last: int, manifest: Manifest, comparison: Comparison, pool: Pool | Cluster
    ) -> None:
        with contextlib.closing(Writer(self._root, last)) as writer:
            types = FieldTypes(kinds_by_name(manifest.sources.values()), self._observer.note)
            shop = BuildContext(
                self._recipe, manifest, writer, pool, self._observer, self._bucket, types
            )
            schedule, claimed = Schedule(shop, comparison.work), False
            try:
                with heartbeat(writer.staging, lambda: schedule.progress):
                    writer.claim(manifest, self._vocabulary.definition)
                    claimed, forced, self._force = True, self._force, False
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

    def _tidy(self, last: int, manifest: Manifest) -> None:
        """Clear up after a builder that was killed just as it finished."""
        with (
            contextlib.suppress(OSError, Superseded),
            contextlib.closing(Writer(self._root, last)) as writer,
        ):
            writer.claim(manifest, self._vocabulary.definition)


def _unwritable(root: Path, error: OSError) -> BuildError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "Make room" if full else "Put that right"
    return BuildError(
        f"cannot write to {root}: {error.strerror or error}. {fix}; what was committed is kept, "
        "and the same command carries on."
    )
