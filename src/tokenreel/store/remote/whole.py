"""A file in a bucket that has no checksums. Only its sha256 can check it, so it comes whole."""

import copy
import time
from collections.abc import Iterator
from typing import BinaryIO

from tokenreel.errors import DataError, UsageError
from tokenreel.store.checksums import BlockHasher, checksums_size, seed_of
from tokenreel.store.files import unreadable
from tokenreel.store.manifest import File
from tokenreel.store.mended import discard_damaged
from tokenreel.store.ranges.pread import read_parts
from tokenreel.store.ranges.stored import Access, Checksums, Parts, StoredFile
from tokenreel.store.remote.bucket import Bucket
from tokenreel.store.remote.cache import Cache
from tokenreel.store.remote.fetching import fetch_soon
from tokenreel.store.remote.places import checked_blocks
from tokenreel.store.watch import Watched, working

_FIX = "Check the cache's disk."
_POLL_SECONDS = 0.02


class WholeFile(StoredFile):
    """Its copy in the cache ends with checksums, made as it was fetched."""

    def __init__(self, cache: Cache, bucket: Bucket, file: File) -> None:
        self.path = f"{bucket}/{file.path}"
        self.size = file.size
        self.sha256 = file.sha256
        self.access = Access.DISTANT
        self._cache = cache
        self._bucket = bucket
        self._file = file
        self._name = f"{file.sha256}-checked"
        self._copy_size = file.size + checksums_size(file.size)
        self.checksums = None
        self.checksums = Checksums(copy.copy(self), file.size, seed_of(file.sha256))

    def read_into(self, parts: Parts) -> None:
        try:
            with self._open() as file, Watched(file.name):
                if not read_parts(file.fileno(), 0, parts):
                    for _, memory in parts:  # it was cut just now, which the checksums will show
                        memory[:] = bytes(len(memory))
        except OSError as error:
            raise unreadable(self._cache.folder, error, _FIX) from None

    def fetch_soon(self, piece: int, before: int) -> bool:
        return fetch_soon(self._cache, self._name, self._copy_size, self._blocks, before)

    def forget(self) -> None:
        discard_damaged("cache", self._cache.folder / self._name)

    def mismatch(self) -> DataError:
        return DataError(f"each copy of {self.path} in {self._cache.folder} is damaged. {_FIX}")

    def _open(self) -> BinaryIO:
        if self._copy_size > self._cache.limit:
            raise UsageError(
                f"{self.path} has {self.size:,} bytes, more than the whole cache. Make the cache "
                "larger, or let the dataset be read by range with `tokenreel upgrade`."
            )
        while not (opened := self._cache.open(self._name, self._copy_size)):
            with working(f"fetching {self.path}"):
                if added := self._cache.add(self._name, self._copy_size, self._blocks()):
                    return added
                time.sleep(_POLL_SECONDS)
        return opened

    def _blocks(self) -> Iterator[bytes]:
        hasher = BlockHasher()
        for block in checked_blocks(self._bucket, self._file):
            hasher.update(block)
            yield block
        yield hasher.finish(seed_of(self.sha256))
