"""Keeps a copy of a build in a bucket or another folder: restored first, and saved as it grows."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenreel.errors import DataError, MismatchError, TokenreelError
from tokenreel.store.beats import COPY_BEAT
from tokenreel.store.files import REPAIR
from tokenreel.store.manifest import File, Manifest
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.records import read_head
from tokenreel.store.remote.bucket import HASTY, Bucket
from tokenreel.store.remote.places import Folder, Place, head_of, open_place
from tokenreel.store.remote.transfer import copy_dataset
from tokenreel.threads import repeating
from tokenreel.wording import listed

_SAVE_SECONDS = 2  # or four times as long as the last save took
_BEAT_SECONDS = 5


class Mirror:
    """A `store` gets a whole copy of `root`. A `bucket` gets its shards from the workers, and only
    the rest from `root`. With neither, this does nothing.
    """

    def __init__(
        self, root: Path, bucket: str | None, store: str | None, note: Callable[[str], None]
    ) -> None:
        self._local, self._bucket, self._note = Folder(root), bucket, note
        where = bucket or store
        self._place = open_place(where) if where else None
        self._hasty_place = open_place(where, HASTY) if where else None
        self._present: dict[str, int] = {}
        self._beating = contextlib.ExitStack()
        self.policy = FilePolicy()
        if bucket:  # the driver opens the dataset for its counts, and reads no shard
            from tokenreel.store.remote.cache import Cache
            from tokenreel.store.remote.dataset import RemoteDataset  # slow to import

            self.policy = FilePolicy(elsewhere=RemoteDataset(bucket, Cache(root, 0)))

    def restore(self, differences: Callable[[Path, Manifest], list[str]]) -> None:
        """`differences` sees a stored dataset's manifest and receipts, before any shard comes."""
        if not self._place or not (head := head_of(self._place)):
            return
        if not self._bucket and not head_of(self._local):
            with tempfile.TemporaryDirectory(prefix="tokenreel-") as folder:
                copy_dataset(self._place, Folder(Path(folder)), wanted=_is_small)
                if found := differences(Path(folder), head.manifest):
                    raise MismatchError(
                        f"the store {self._place} was built from something else: {listed(found)}. "
                        "To add to it, give --append. Otherwise use another --store, or --force, "
                        "which replaces what it holds."
                    )
        copied = copy_dataset(self._place, self._local, wanted=self._is_local)
        if copied.files and not self._bucket:
            self._note(f"restored {copied.files:,} files from {self._place}")

    def save(self, force: bool = False) -> None:
        self._save_to(self._place, force)

    def _save_to(self, place: Place | None, force: bool = False) -> None:
        if place:
            copy_dataset(self._local, place, force, wanted=self._is_local, present=self._present)

    def finish(self) -> None:
        if self._bucket:
            there = Bucket(self._bucket).list()
            for file in read_head(self._local.path).manifest.files():
                if not self._is_local(file) and there.get(file.path, [None])[0] != file.size:
                    raise DataError(f"{self._bucket}/{file.path} is missing or cut. {REPAIR}")
        self.save()

    @contextlib.contextmanager
    def saving(self, force: bool) -> Iterator[None]:
        """Once under way, a failure to save does not stop the build: the last save tries again."""
        self.save(force)
        if not (place := self._hasty_place):
            yield
            return
        took = 0.0

        def save() -> None:
            nonlocal took
            started = time.monotonic()
            try:
                self._save_to(place)
            except (TokenreelError, OSError) as error:
                self._note(f"could not save to {self._place} yet: {error}")
            took = time.monotonic() - started

        self._beating.close()
        self._beating.enter_context(_beating_in(place))  # through the last save too
        with repeating(save, lambda: max(_SAVE_SECONDS, 4 * took)):
            yield

    def close(self) -> None:
        self._beating.close()

    def _is_local(self, file: File) -> bool:
        return not self._bucket or _is_small(file)


@contextlib.contextmanager
def _beating_in(place: Place) -> Iterator[None]:
    def beat() -> None:
        now = b"%010d" % time.time()
        with contextlib.suppress(TokenreelError, OSError):
            place.write(COPY_BEAT, lambda: [now], len(now))

    beat()
    try:
        with repeating(beat, lambda: _BEAT_SECONDS):
            yield
    finally:
        with contextlib.suppress(TokenreelError, OSError):
            place.delete(COPY_BEAT)


def _is_small(file: File) -> bool:
    return file.path.endswith((".receipt", ".json"))
