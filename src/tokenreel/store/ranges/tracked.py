"""A file with no checksums, watched so that it is not read once cut, replaced or deleted."""

import os
import threading
from pathlib import Path
from typing import BinaryIO

from tokenreel.store.files import damaged, sha256_of
from tokenreel.store.manifest import File
from tokenreel.store.ranges.local import LocalFile
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.watch import Watched, working

Stamp = tuple[int, int, int]

_hashing = [threading.Lock() for _ in range(64)]  # streams that want one file hash it once


class TrackedFile(LocalFile):
    """Trusted as first seen. If its inode or times then change, its sha256 decides."""

    __slots__ = ("_bad", "_good", "_imported_at", "_on_sight")

    def __init__(self, root: Path, file: File, policy: FilePolicy, hash_first: bool) -> None:
        super().__init__(root, file, policy)
        self._on_sight = not hash_first
        self._imported_at = file.outside.mtime_ns if file.outside else None
        self._good: Stamp | None = None
        self._bad: Stamp | None = None

    def check_size(self) -> None:
        self._look()

    def stamp(self, afresh: bool = False) -> Stamp:
        if self._good and not (afresh and self._changed()):
            return self._good
        with _hashing[hash(self.sha256) % len(_hashing)]:
            if (stamp := self._look()) not in (self._good, self._bad):
                self._policy.check_inside(self.path)
                with working(f"checking the sha256 of {self.path}"):
                    found = sha256_of(self.path, self.offset, self.size)
                if found == self.sha256:
                    self._good = stamp
                else:
                    self._bad = stamp
        if stamp != self._good:
            raise damaged(self.path)
        return stamp

    def open(self) -> BinaryIO:
        self.stamp(afresh=True)
        return super().open()

    def forget(self) -> None:
        super().forget()
        self.stamp(afresh=True)

    def _changed(self) -> bool:
        try:  # once for each file in each block, so it is kept short
            with Watched(self.path):
                stat = os.stat(self.path)
        except OSError:
            return True
        return stat.st_size != self._whole or _stamp(stat) != self._good

    def _look(self) -> Stamp:
        stat = self._stat()
        if self._on_sight and self._imported_at in (None, stat.st_mtime_ns):
            self._good = _stamp(stat)
        self._on_sight = False
        return _stamp(stat)


def _stamp(stat: os.stat_result) -> Stamp:
    return stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
