"""Datasets in a bucket, offered through a cache. Only their manifests are kept whole."""

import contextlib
import hashlib
import logging
import threading
import time
from pathlib import Path

from tokenreel.errors import NotFoundError, UnavailableError, UsageError
from tokenreel.store.manifest import File
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.remote.bucket import Bucket
from tokenreel.store.remote.cache import Cache, CachedFile
from tokenreel.store.remote.places import mirror_records
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.inspect.thrashing import thrashing
from tokenreel.values import NAME, check_name
from tokenreel.wire.logs import event
from tokenreel.wording import suggest

_FRESH_SECONDS = 2  # how long a manifest is used without a look at the bucket
_locks: dict[str, threading.Lock] = {}


class RemoteRoot:
    """A URL that is itself a dataset is offered under its last name."""

    def __init__(self, url: str, folder: Path, limit: int, hash_first: bool) -> None:
        self._top, self._only = url.rstrip("/"), ""
        if Bucket(url).list("manifest"):  # also shows at once whether the bucket can be read
            self._top, _, self._only = self._top.rpartition("/")
            check_name(self._only, "dataset")
        elif not Bucket(url).folders():
            event("no datasets yet", logging.WARNING, root=url)
        if limit < 1:
            raise UsageError("the cache has no room. Give a --cache-size of several shards.")
        self._cache = Cache(folder.absolute() / "files", limit, hash_first)
        self._manifests = folder.absolute() / hashlib.sha256(self._top.encode()).hexdigest()[:16]
        self._manifests.mkdir(parents=True, exist_ok=True)
        self._seen: dict[str, tuple[float, object]] = {}
        self.policy = FilePolicy(elsewhere=self._file)

    def names(self) -> list[str]:
        found = [self._only] if self._only else Bucket(self._top).folders()
        return sorted(name for name in found if NAME.fullmatch(name) and self._mirrored(name))

    def locate(self, name: str) -> Path:
        if not name:
            raise UsageError(f"the request names no dataset. {suggest('', self.names())}")
        check_name(name, "dataset")
        if self._only not in ("", name) or not self._mirrored(name):
            raise NotFoundError(
                f"this server has no dataset {name!r}. {suggest(name, self.names())}"
            )
        return self._manifests / name

    def warning(self, bound: BoundPlan) -> str:
        return thrashing(bound, self._cache.limit)

    def _mirrored(self, name: str) -> bool:
        """While the bucket is slow or away, the last manifest seen will do."""
        lock, (when, records) = (
            _locks.setdefault(name, threading.Lock()),
            self._seen.get(name, (0, None)),
        )
        if time.monotonic() > when + _FRESH_SECONDS and lock.acquire(blocking=not records):
            try:
                with contextlib.suppress(UnavailableError) if records else contextlib.nullcontext():
                    records = mirror_records(self._bucket(name), self._manifests / name, records)
                self._seen[name] = time.monotonic(), records
            finally:
                lock.release()
        return bool(records)

    def _bucket(self, name: str) -> Bucket:
        return Bucket(f"{self._top}/{name}")

    def _file(self, root: Path, file: File) -> CachedFile:
        return CachedFile(self._cache, self._bucket(root.name), file)
