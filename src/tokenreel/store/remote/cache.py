"""A folder of bounded size that holds pieces of remote datasets' files, named by their hashes.

Its whole state is on disk, so processes may share it and be killed. A file's modification time is
its last use. A download holds its full size from the start. Nothing here is trusted: every read is
checked. Locks only keep the limit exact, and it works without them.
"""

import contextlib
import fcntl
import os
import re
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tokenreel.errors import require
from tokenreel.parsing import parse_size
from tokenreel.store.cached import SEAL_SIZE, cache_home, sealed
from tokenreel.store.files import lock_if_possible
from tokenreel.store.mended import discard_damaged
from tokenreel.store.watch import Watched

PIECE = 2**22  # bytes; a file that has checksums is cached in pieces of this size

_SIZE_VARIABLE = "TOKENREEL_CACHE_SIZE"
_OWN = re.compile(r"[0-9a-f]{64}(-\w+)?(\.part)?")
_LEDGER = struct.Struct("<qd")  # no fewer bytes than are in use, and when they were last counted
_RECOUNT_SECONDS = 600
_ABANDONED_SECONDS = 120  # with no locks, a download that has not grown for this long is dead
_SMALL_SHARE = 0.2
_AFTER_EVICTING = 0.9  # of the limit, so that a large folder is seldom listed


class Cache(NamedTuple):
    """A folder of fetched files, of at most `limit` bytes."""

    folder: Path
    limit: int
    for_all_ranks: bool = True  # a server's is; a loader's serves its own rank

    def keeps_all(self, kind_size: int | None) -> bool:
        """Whether files that take this much together, such as checksums, are kept once read."""
        return kind_size is not None and kind_size <= self.limit * _SMALL_SHARE

    def open(self, name: str, size: int) -> BinaryIO | None:
        """None if it is not here. An open file stays readable, even if it is evicted."""
        path = f"{self.folder}/{name}"
        with Watched(path):
            try:
                opened = open(path, "rb", buffering=0)  # noqa: SIM115
            except (FileNotFoundError, NotADirectoryError):
                return None
            if os.fstat(opened.fileno()).st_size == size:
                with contextlib.suppress(OSError):  # it may be another user's
                    os.utime(opened.fileno())
                return opened
        opened.close()
        discard_damaged("cache", path)
        return None

    def add(self, name: str, size: int, blocks: Iterable[bytes]) -> BinaryIO | None:
        """None if another has fetched it or is doing so, or if downloads fill the cache."""
        path = self.folder / name
        with self._locked() as ledger:
            draft = None if path.exists() else self._reserve(ledger, f"{path}.part", size)
        if not draft:
            return None
        try:
            for block in blocks:
                with Watched(draft.name):
                    draft.write(block)
                    draft.flush()
            with self._locked(), contextlib.suppress(FileNotFoundError):  # or it is counted twice
                os.rename(draft.name, path)
        except BaseException:
            Path(draft.name).unlink(missing_ok=True)
            draft.close()
            raise
        return draft

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o666), "r+b") as lock:
            lock_if_possible(lock)
            yield lock.fileno()

    def _reserve(self, ledger: int, draft_path: str, size: int) -> BinaryIO | None:
        if _in_use(draft_path):
            return None
        entry = os.pread(ledger, _LEDGER.size + SEAL_SIZE, 0)
        used, counted = (
            _LEDGER.unpack_from(entry) if entry == sealed(entry[: _LEDGER.size], 0) else (0, 0)
        )
        if used + size > self.limit or abs(time.time() - counted) > _RECOUNT_SECONDS:
            used, counted = self._make_room(size), time.time()
        if used + size > self.limit:
            return None
        os.pwrite(ledger, sealed(_LEDGER.pack(used + size, counted), 0), 0)
        try:
            draft = open(draft_path, "x+b")  # noqa: SIM115
        except FileExistsError:
            return None
        lock_if_possible(draft)
        draft.truncate(size)
        return draft

    def _make_room(self, size: int) -> int:
        """Drop the files used longest ago, if that makes room. Gives the bytes then in use."""
        whole = []
        downloading = 0
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if not _OWN.fullmatch(entry.name):
                    continue
                if not entry.name.endswith(".part"):
                    whole.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
                elif _in_use(entry.path):
                    downloading += entry.stat().st_size
        used = downloading + sum(held for _, held, _ in whole)
        if downloading + size <= self.limit < used + size:
            for _, held, oldest in sorted(whole):
                if used + size > self.limit * _AFTER_EVICTING:
                    Path(oldest).unlink(missing_ok=True)
                    used -= held
        return used


def cache_in(folder: Path, size: str, for_all_ranks: bool = True) -> Cache:
    limit = parse_size(size)
    require(limit > 0, "the cache has no room. Give it a size such as 10GB.")
    return Cache(folder.absolute() / "files", limit, for_all_ranks)


def own_cache() -> Cache:
    """That of a loader or a command that reads a bucket with no server."""
    size = os.environ.get(_SIZE_VARIABLE) or "10GB"
    return cache_in(cache_home() / "buckets", size, for_all_ranks=False)


def _in_use(draft_path: str) -> bool:
    """Whether a download is under way there. What a dead one left is deleted."""
    with contextlib.suppress(FileNotFoundError), open(draft_path, "r+b") as draft:
        try:
            fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            if time.time() - os.fstat(draft.fileno()).st_mtime < _ABANDONED_SECONDS:
                return True
        os.unlink(draft_path)
    return False
