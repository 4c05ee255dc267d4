"""A folder of bounded size that holds the files of remote datasets, each named by its hash.

Its whole state is on disk, so processes may share it and be killed. A file's modification time is
its last use. A download holds its full size from the start, and is locked until it is verified.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tokenreel.errors import TokenreelError, UsageError
from tokenreel.store.files import unreadable
from tokenreel.store.manifest import File
from tokenreel.store.ranges.pread import read_parts
from tokenreel.store.ranges.stored import Access, Parts, StoredFile
from tokenreel.store.remote.bucket import Bucket
from tokenreel.store.remote.places import checked_blocks

_OWN = re.compile(r"[0-9a-f]{64}(\.part)?")
_AHEAD_SHARE = 0.25  # of the cache, for one stream's coming files
_fetching = ThreadPoolExecutor(4, "tokenreel-fetch")
_asked: set[str] = set()


class Cache(NamedTuple):
    """A folder of fetched files, of at most `limit` bytes."""

    folder: Path
    limit: int
    hash_first: bool = False  # also check the files that were here before

    def open(self, bucket: Bucket, file: File) -> BinaryIO:
        """An open file stays readable, even if it is evicted."""
        if file.size > self.limit:
            raise UsageError(
                f"{bucket}/{file.path} has {file.size:,} bytes, more than the whole cache. Raise "
                "the server's --cache-size."
            )
        path = self.folder / file.sha256
        while not (opened := _if_whole(path, file.size)):
            with _locked(self.folder):
                draft = None if path.exists() else self._reserve(path, file.size)
            if draft:
                return _download(bucket, file, draft, path)
            time.sleep(0.02)  # another is fetching it, or downloads fill the cache
        return opened

    def _reserve(self, path: Path, size: int) -> BinaryIO | None:
        whole, used = [], size
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if not _OWN.fullmatch(entry.name):
                    continue
                if not entry.name.endswith(".part"):
                    whole.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
                elif not _in_use(entry.path):
                    os.unlink(entry.path)
                elif entry.name.startswith(path.name):
                    return None
                else:
                    used += entry.stat().st_size
        if used > self.limit:
            return None
        used += sum(held for _, held, _ in whole)
        for _, held, oldest in sorted(whole):
            if used > self.limit:
                Path(oldest).unlink(missing_ok=True)
                used -= held
        draft = path.with_suffix(".part").open("w+b")
        fcntl.flock(draft, fcntl.LOCK_EX)
        draft.truncate(size)
        return draft


class CachedFile(StoredFile):
    """Fetched whole when needed. It is opened for each read, so that eviction frees its space."""

    def __init__(self, cache: Cache, bucket: Bucket, file: File) -> None:
        self.path = f"{bucket}/{file.path}"
        self.size = file.size
        self.sha256 = file.sha256
        self.access = Access.DISTANT
        self.checksums = None
        self.cache = cache
        self._bucket = bucket
        self._file = file
        self._trusted = not cache.hash_first

    def open(self) -> BinaryIO:
        opened = self.cache.open(self._bucket, self._file)
        if not self._trusted:
            if hashlib.file_digest(opened, "sha256").hexdigest() != self.sha256:  # type: ignore[call-overload]
                opened.close()
                self.forget()
                return self.open()
            self._trusted = True
        opened.seek(0)
        return opened

    def read_into(self, parts: Parts) -> None:
        try:
            with self.open() as file:
                if not read_parts(file.fileno(), 0, parts):
                    raise self.mismatch()
        except OSError as error:
            raise unreadable(self.cache.folder, error, "Check the cache's disk.") from None

    def forget(self) -> None:
        (self.cache.folder / self.sha256).unlink(missing_ok=True)

    def fetch_soon(self, before: int) -> bool:
        if before + self.size > self.cache.limit * _AHEAD_SHARE:
            return False
        if self.sha256 not in _asked:
            _asked.add(self.sha256)
            _fetching.submit(self._fetch)
        return True

    def _fetch(self) -> None:
        with contextlib.suppress(TokenreelError, OSError):  # the read that needs it will say why
            self.open().close()
        _asked.discard(self.sha256)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _download(bucket: Bucket, file: File, draft: BinaryIO, path: Path) -> BinaryIO:
    try:
        draft.writelines(checked_blocks(bucket, file))
        draft.flush()
        os.fsync(draft.fileno())
        with _locked(path.parent):  # so that it is always counted once
            os.rename(draft.name, path)
    except BaseException:
        Path(draft.name).unlink(missing_ok=True)
        draft.close()
        raise
    draft.seek(0)
    return draft


def _if_whole(path: Path, size: int) -> BinaryIO | None:
    try:
        opened = path.open("rb")
    except FileNotFoundError:
        return None
    if os.fstat(opened.fileno()).st_size == size:
        os.utime(opened.fileno())
        return opened
    opened.close()
    path.unlink(missing_ok=True)
    return None


def _in_use(path: str) -> bool:
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
