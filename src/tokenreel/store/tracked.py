"""A shard's file, watched so that a cut, replaced or deleted one is never read as good."""

import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

from tokenreel.errors import DataError
from tokenreel.store.files import REPAIR, check_content, check_size
from tokenreel.store.mappings import Mapping, cached_mapping

_Stamp = tuple[int, int]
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
    """Trusted as first seen. If its inode or time then changes, its sha256 decides."""

    __slots__ = ("_bad", "_good", "path", "sha256", "size")

    def __init__(self, path: str, size: int, sha256: str, hash_first: bool = False) -> None:
        self.path, self.size, self.sha256 = path, size, sha256
        stamp = self._stamp()
        self._good: _Stamp | None = None if hash_first else stamp
        self._bad: _Stamp | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TrackedFile, (self.path, self.size, self.sha256, self._good is None)

    def check(self) -> _Stamp:
        stamp = self._stamp()
        if stamp != self._good:
            with _hashing[hash(self.path) % len(_hashing)]:
                if stamp == self._bad:
                    raise DataError(f"{self.path} is still damaged. {REPAIR}")
                if stamp != self._good:
                    self._bad = stamp
                    check_content(self.path, self.sha256)
                    self._good, self._bad = stamp, None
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
        return stat.st_ino, stat.st_mtime_ns
