"""A dataset in a bucket. Its manifest is mirrored on a disk, and its files go through a cache."""

import concurrent.futures
import contextlib
import hashlib
import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tokenreel.errors import AccessError, DataError, NotFoundError
from tokenreel.store import watch
from tokenreel.store.cached import claim
from tokenreel.store.files import unreadable
from tokenreel.store.manifest import File
from tokenreel.store.mended import note_damage
from tokenreel.store.remote.bucket import HASTY, Bucket, Listed
from tokenreel.store.remote.cache import Cache
from tokenreel.store.remote.places import list_records, mirror_records, relative_url
from tokenreel.store.remote.ranged import RangedFile
from tokenreel.store.remote.whole import WholeFile
from tokenreel.threads import in_background

T = TypeVar("T")

_FRESH_SECONDS = 2  # how long a manifest is used without a look at the bucket
_LOOK_PATIENCE = 0.5  # seconds of waiting for such a look
_PATIENCE = 30  # seconds of waiting for another process to mirror it


class RemoteDataset:
    """The dataset that may be at a URL. `root` is the folder that mirrors its manifest.

    If it is a view, its parent must be under the URL `within`.
    """

    def __init__(self, url: str, cache: Cache, within: str = "") -> None:
        self._within = within
        self._relatives: dict[str, RemoteDataset] = {}
        self.cache = cache
        self._bucket = Bucket(url, HASTY)
        above, _, name = self._bucket.url.rpartition("/")
        self.root = cache.folder.parent / hashlib.sha256(above.encode()).hexdigest()[:16] / name
        self._records: dict[str, Listed] = {}
        self._looked = 0.0
        self._first_look = threading.Lock()

    @property
    def url(self) -> str:
        return self._bucket.url

    def relative(self, path: str) -> "RemoteDataset":
        if path not in self._relatives:
            url = relative_url(self.url, path)
            if not url or (self._within and not url.startswith(f"{self._within}/")):
                raise AccessError(
                    f"{self.url} is a view, and its parent, at {path} from it, is outside "
                    f"{self._within or 'the bucket'}. Copy the view there with `tokenreel push`."
                )
            self._relatives.setdefault(path, RemoteDataset(url, self.cache))
        return self._relatives[path]

    def whole(self, file: File) -> WholeFile:
        return WholeFile(self.cache, self._bucket, file)

    def ranged(self, file: File, kind_size: int | None) -> RangedFile:
        return RangedFile(self.cache, self._bucket.url, file, self.cache.keeps_all(kind_size))

    def exists(self) -> bool:
        """This brings the mirror up to date. While the bucket is away, the last one will do."""
        if not self._records:
            with self._first_look:
                if not self._records:
                    self._mirror({})
                    self._looked = time.monotonic()
        elif time.monotonic() > self._looked + _FRESH_SECONDS:
            self._looked = math.inf
            looking = in_background(watch.on_behalf_of, watch.NOBODY, self._look)
            concurrent.futures.wait([looking], _LOOK_PATIENCE)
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

    def _look(self) -> None:
        """Nobody hears if this fails. A read that needs the bucket will say why."""
        try:
            if list_records(self._bucket) != self._records:
                self._mirror(self._records)
        finally:
            self._looked = time.monotonic()

    def _mirror(self, known: dict[str, Listed]) -> None:
        """In turn with other processes, or one could put back what another has seen replaced."""
        try:
            with (
                watch.working(f"fetching the manifest of {self._bucket}"),
                claim(self.root, _PATIENCE),
            ):
                self._records = mirror_records(self._bucket, self.root, known)
        except OSError as error:
            raise unreadable(self.root, error, "Use a cache that can be written to.") from None
