"""The builder service's queue. It is kept on disk, so builds outlive the service."""

import threading
import time
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from tokenreel.builder.access import Access
from tokenreel.builder.inputs.listing import check_places
from tokenreel.builder.progress import Control, Progress
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.run import Job, Resources, run_build
from tokenreel.errors import (
    AccessError,
    BuildError,
    DataError,
    MismatchError,
    NotFoundError,
    TokenreelError,
    UsageError,
)
from tokenreel.store.cached import cache_home
from tokenreel.store.files import replacing
from tokenreel.values import Value, check_name, digest
from tokenreel.wire.logs import event, log
from tokenreel.wording import printable, suggest

_MOST_NOTES = 100


class Entry(Value, frozen=True):
    dataset: str
    recipe: Recipe
    base: str
    force: bool  # cleared once the old dataset is gone, so that a restart does not begin again
    queued_at: float
    status: Literal["queued", "building", "complete", "failed", "cancelled"] = "queued"
    progress: Progress = Progress()
    error: str = ""
    error_type: str = ""
    notes: tuple[str, ...] = ()
    report: str = ""

    @property
    def active(self) -> bool:
        return self.status in ("queued", "building")


class Jobs:
    """Runs one build at a time, since each uses every core."""

    def __init__(self, root: str, access: Access, resources: Resources) -> None:
        self._access, self._resources = access, resources
        self._bucket = root.rstrip("/") if "://" in root else None
        self._root = (
            cache_home() / "builder" / digest(root)[:16] if self._bucket else Path(root).resolve()
        )
        self._folder = self._root / ".builds"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._entries = {path.stem: _load(path) for path in self._folder.glob("*.json")}
        self._changed = threading.Condition()
        self._running: tuple[str, Control] | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="tokenreel-builds")

    def begin(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Stop, leaving the running build to be taken up at the next start."""
        with self._changed:
            self._closed = True
            if self._running:
                self._running[1].suspend()
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join()

    def start(self, dataset: str, recipe: Recipe, base: str, force: bool) -> Entry:
        """Before `begin`, a changed recipe replaces the one that the last run left unfinished."""
        self._out(dataset)
        if "\0" in base:
            raise UsageError("`base` is not a path.")
        base = base or str(next(iter(self._access.roots), self._root))
        check_places(recipe, Path(base), self._access)
        with self._changed:
            known = self._entries.get(dataset)
            if known and known.active and (self._thread.is_alive() or known.recipe == recipe):
                if (known.recipe, known.base) != (recipe, base):
                    raise MismatchError(
                        f"{dataset!r} is being built from another recipe. Cancel that build, "
                        "wait for it, or use another name."
                    )
                return known
            self._put(Entry(dataset, recipe, base, force, time.time()))
            return self._entries[dataset]

    def get(self, dataset: str) -> Entry:
        entries = dict(self._entries)
        if dataset not in entries:
            raise NotFoundError(f"there is no build of {dataset!r}. {suggest(dataset, entries)}")
        return entries[dataset]

    def all(self) -> list[Entry]:
        return [entry for _, entry in sorted(dict(self._entries).items())]

    def cancel(self, dataset: str) -> Entry:
        with self._changed:
            running = self._running
            if running and running[0] == dataset:
                running[1].cancel()
                self._changed.wait_for(lambda: self._running is not running)
            elif self.get(dataset).active:
                self._put(replace(self.get(dataset), status="cancelled"))
            return self.get(dataset)

    def progress(self, progress: Progress) -> None:
        with self._changed:
            entry = self._current()
            self._entries[entry.dataset] = entry = replace(entry, progress=progress)
            if entry.force:
                self._put(replace(entry, force=False))

    def note(self, message: str) -> None:
        with self._changed:
            entry = self._current()
            event("build note", dataset=entry.dataset, note=message)
            notes = (*entry.notes, printable(message))[:_MOST_NOTES]
            self._entries[entry.dataset] = replace(entry, notes=notes)

    def _current(self) -> Entry:
        assert self._running
        return self._entries[self._running[0]]

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or any(e.active for e in self.all()))
                if self._closed:
                    return
                entry = min((e for e in self.all() if e.active), key=lambda e: e.queued_at)
                control = Control()
                self._running = entry.dataset, control
                self._entries[entry.dataset] = replace(entry, status="building")
            outcome = self._build(entry, control)
            with self._changed:
                if outcome["status"] != "failed" or not self._closed:
                    self._finish(replace(self._current(), **outcome))
                self._running = None
                self._changed.notify_all()

    def _build(self, entry: Entry, control: Control) -> dict[str, str]:
        event("build started", dataset=entry.dataset)
        try:
            out = self._out(entry.dataset)
            store = self._resources.store
            resources = self._resources._replace(
                store=store and f"{store.rstrip('/')}/{entry.dataset}"
            )
            job = Job(entry.recipe, Path(entry.base), out, resources, entry.force, self._access)
            report = run_build(job, self, control)
        except Exception as error:
            if not isinstance(error, TokenreelError):
                log.exception("the build of %s met a bug", entry.dataset)
            status = "cancelled" if control.cancelled else "failed"
            return {
                "status": status,
                "error": printable(str(error)),
                "error_type": type(error).__name__,
            }
        tokens = report.info.tokens
        self.progress(
            replace(self.get(entry.dataset).progress, tokens=tokens, expected_tokens=tokens)
        )
        return {"status": "complete", "report": str(report)}

    def _finish(self, entry: Entry) -> None:
        event(
            f"build {entry.status}",
            dataset=entry.dataset,
            tokens=entry.progress.tokens,
            error=entry.error,
        )
        try:
            self._put(entry)
        except TokenreelError:  # a full disk must not stop the queue
            self._entries[entry.dataset] = entry

    def _put(self, entry: Entry) -> None:
        path = self._folder / f"{entry.dataset}.json"
        try:
            with replacing(path) as file:
                file.write(msgspec.json.encode(entry))
        except OSError as error:
            raise BuildError(f"cannot write {path}: {error.strerror}. Put that right.") from None
        self._entries[entry.dataset] = entry
        self._changed.notify_all()

    def _out(self, dataset: str) -> Path | str:
        check_name(dataset, "dataset")
        if self._bucket:
            return f"{self._bucket}/{dataset}"
        out = self._root / dataset
        inside = (out, out / "manifest", out / "staging", out / "shards", *out.glob("shards/*"))
        if any(path.is_symlink() for path in inside):
            raise AccessError(
                f"{dataset!r} is or holds a symbolic link, and this builder writes only under its "
                "own root. Use another name."
            )
        return out


def _load(path: Path) -> Entry:
    try:
        entry = msgspec.json.decode(path.read_bytes(), type=Entry)
    except msgspec.DecodeError as error:
        raise DataError(f"{path} is damaged: {error}. Delete it; the dataset is safe.") from None
    return replace(entry, status="queued") if entry.active else entry
