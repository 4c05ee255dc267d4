"""A dataset in a bucket. Its manifest is mirrored on a disk, and its files go through a cache."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tokenreel.errors import DataError, NotFoundError, Outage
from tokenreel.store.cached import claim
from tokenreel.store.files import unreadable
from tokenreel.store.manifest import File
from tokenreel.store.mended import note_damage
from tokenreel.store.remote.bucket import HASTY, Bucket, Listed
from tokenreel.store.remote.cache import Cache
from tokenreel.store.remote.places import list_records, mirror_records
from tokenreel.store.remote.ranged import RangedFile
from tokenreel.store.remote.whole import WholeFile
from tokenreel.store.watch import working

T = TypeVar("T")

_FRESH_SECONDS = 2  # how long a manifest is used without a look at the bucket
_PATIENCE = 30  # seconds of waiting for another process to mirror it


class RemoteDataset:
    """The dataset that may be at a URL. `root` is the folder that mirrors its manifest."""

    def __init__(self, url: str, cache: Cache) -> None:
        self.cache = cache
        self._bucket = Bucket(url, HASTY)
        above, _, name = self._bucket.url.rpartition("/")
        self.root = cache.folder.parent / hashlib.sha256(above.encode()).hexdigest()[:16] / name
        self._records: dict[str, Listed] = {}
        self._looked = 0.0
        self._looking = threading.Lock()

    def whole(self, file: File) -> WholeFile:
        return WholeFile(self.cache, self._bucket, file)

    def ranged(self, file: File, kind_size: int | None) -> RangedFile:
        return RangedFile(self.cache, self._bucket.url, file, self.cache.keeps_all(kind_size))

    def exists(self) -> bool:
        """This brings the mirror up to date. While the bucket is away, the last one will do."""
        known = bool(self._records)
        if not known:
            with self._looking:
                if not self._records:
                    self._mirror({})
                    self._looked = time.monotonic()
        elif time.monotonic() > self._looked + _FRESH_SECONDS and self._looking.acquire(False):
            try:
                with contextlib.suppress(Outage):
                    if list_records(self._bucket) != self._records:
                        self._mirror(self._records)
                self._looked = time.monotonic()
            finally:
                self._looking.release()
        return bool(self._records)

    def read(self, read_manifest: Callable[[], T]) -> T:
        """Read the mirror. If that is damaged or gone, it is fetched again."""
        if not self.exists():
            raise NotFoundError(
                f"{self._bucket} is not a dataset: it has no manifest. Check the URL, or copy one "
                "there with `tokenreel push`."
            )
        with contextlib.suppress(DataError, NotFoundError):
            return read_manifest()
        self._mirror({})
        try:
            result = read_manifest()
        except (DataError, NotFoundError) as error:
            raise type(error)(str(error).replace(str(self.root), self._bucket.url)) from None
        note_damage("cache", self.root / "manifest")
        return result

    def _mirror(self, known: dict[str, Listed]) -> None:
        """In turn with other processes, or one could put back what another has seen replaced."""
        try:
            with working(f"fetching the manifest of {self._bucket}"), claim(self.root, _PATIENCE):
                self._records = mirror_records(self._bucket, self.root, known)
        except OSError as error:
            raise unreadable(self.root, error, "Use a cache that can be written to.") from None
