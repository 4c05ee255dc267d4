"""A shard's file, watched so that a cut, replaced or deleted one is never read as good."""

import os
import threading
from pathlib import Path
from typing import NamedTuple

from tokenreel.errors import DataError
from tokenreel.store.files import check_size, damaged, sha256_of
from tokenreel.store.mappings import Mapping, cached_mapping

_Stamp = tuple[int, int, int]
_hashing = [threading.Lock() for _ in range(64)]  # streams that want one file hash it once


class Trust(NamedTuple):
    """How far a dataset's files are believed."""

    within: Path | None = None  # no link may lead out of this folder
    hash_first: bool = False  # check a file's sha256 before its first use

    def check_inside(self, path: str | Path) -> None:
        if self.within and not Path(os.path.realpath(path)).is_relative_to(self.within):
            raise DataError(
                f"{path} leads out of the server's root by a symbolic link. Put the file itself "
                "there, or serve a folder that holds both."
            )


class TrackedFile:
    """Trusted as first seen. If its inode or times then change, its sha256 decides."""

    __slots__ = ("_bad", "_good", "_trust", "path", "sha256", "size")

    def __init__(self, path: str, size: int, sha256: str, trust: Trust) -> None:
        self.path, self.size, self.sha256, self._trust = path, size, sha256, trust
        if trust.within and os.path.islink(path):
            trust.check_inside(path)
        stamp = self._stamp()
        self._good: _Stamp | None = None if trust.hash_first else stamp
        self._bad: _Stamp | None = None

    def check(self) -> _Stamp:
        try:  # once for each file in each chunk, so it is kept short
            stat = os.stat(self.path)
            stamp = stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
            if stamp == self._good and stat.st_size == self.size:
                return stamp
        except OSError:
            pass
        self._trust.check_inside(self.path)
        with _hashing[hash(self.path) % len(_hashing)]:
            if (stamp := self._stamp()) not in (self._good, self._bad):
                if sha256_of(self.path) == self.sha256:
                    self._good = stamp
                else:
                    self._bad = stamp
        if stamp != self._good:
            raise damaged(self.path)
        return stamp

    def mapping(self) -> Mapping:
        """For reading in place. Touching a part that is cut off later kills the process."""
        return cached_mapping(self.path, self.size, False, self.check())

    def scattered(self) -> tuple[Mapping, _Stamp]:
        """For `gather`. What it copies is good if `check` gives the same stamp afterwards."""
        stamp = self._good or self.check()
        return cached_mapping(self.path, self.size, True, stamp), stamp

    def _stamp(self) -> _Stamp:
        stat = check_size(self.path, self.size)
        return stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
