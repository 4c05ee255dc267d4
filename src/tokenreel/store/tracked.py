"""A dataset's file, watched so that a cut, replaced or deleted one is never read as good."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tokenreel.errors import AccessError, DataError
from tokenreel.store.files import check_size, damaged, place_of, sha256_of, unreadable
from tokenreel.store.manifest import File
from tokenreel.store.mapped import MappedReader
from tokenreel.store.mappings import Mapping, cached_mapping
from tokenreel.store.stored import Stamp, StoredFile

_hashing = [threading.Lock() for _ in range(64)]  # streams that want one file hash it once


class FilePolicy(NamedTuple):
    """Where a dataset's files may be, and how far they are believed."""

    within: tuple[Path, ...] = ()  # if any: no link or import may lead out of these folders
    hash_first: bool = False  # check a file's sha256 before its first use
    elsewhere: Callable[[Path, File], StoredFile] | None = None  # finds files that are not local

    def check_inside(self, path: str | Path, imported: bool = False) -> None:
        real = Path(os.path.realpath(path))
        if not self.within or any(map(real.is_relative_to, self.within)):
            return
        if imported:
            raise AccessError(
                f"this dataset's tokens are in {path}, outside the server's root. Have the "
                "operator add an --allow for that folder."
            )
        raise DataError(
            f"{path} leads out of the server's root by a symbolic link. Put the file itself "
            "there, or have the operator add an --allow."
        )


class TrackedFile(StoredFile):
    """Trusted as first seen. If its inode or times then change, its sha256 decides."""

    __slots__ = ("_bad", "_good", "_policy", "_whole", "offset", "path", "sha256", "size")
    reader = MappedReader()

    def __init__(self, root: Path, file: File, policy: FilePolicy) -> None:
        self.path, self.offset, self._whole = place_of(root, file)
        self.size = file.size
        self.sha256 = file.sha256
        self._policy = policy
        if policy.within and (file.outside or os.path.islink(self.path)):
            policy.check_inside(self.path, imported=bool(file.outside))
        stamp = self._stamp()
        touched = file.outside and file.outside.mtime_ns != stamp[1]  # others write to those
        self._good: Stamp | None = None if policy.hash_first or touched else stamp
        self._bad: Stamp | None = None

    def check(self) -> Stamp:
        try:  # once for each file in each block, so it is kept short
            stat = os.stat(self.path)
            stamp = stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
            if stamp == self._good and stat.st_size == self._whole:
                return stamp
        except OSError:
            pass
        self._policy.check_inside(self.path)
        with _hashing[hash(self.sha256) % len(_hashing)]:
            if (stamp := self._stamp()) not in (self._good, self._bad):
                if sha256_of(self.path, self.offset, self.size) == self.sha256:
                    self._good = stamp
                else:
                    self._bad = stamp
        if stamp != self._good:
            raise damaged(self.path)
        return stamp

    def open(self) -> BinaryIO:
        self.check()
        try:
            return open(self.path, "rb")
        except OSError as error:
            raise unreadable(self.path, error) from None

    def mapping(self, scattered: bool = False) -> tuple[Mapping, Stamp]:
        stamp = (scattered and self._good) or self.check()
        return cached_mapping(self.path, self._whole, scattered, stamp), stamp

    def _stamp(self) -> Stamp:
        stat = check_size(self.path, self._whole)
        return stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
