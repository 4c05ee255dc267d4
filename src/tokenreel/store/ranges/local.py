"""A dataset's file, on a disk or a mounted file system."""

import errno
import os
from pathlib import Path
from typing import BinaryIO

from tokenreel.errors import DataError
from tokenreel.store.files import REPAIR, blocks_at, check_size, place_of, unreadable
from tokenreel.store.manifest import File
from tokenreel.store.ranges.mappings import Mapping, mappings
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.ranges.pread import Descriptor, descriptors, read_parts
from tokenreel.store.ranges.stored import Access, Parts, StoredFile
from tokenreel.store.watch import Watched


class LocalFile(StoredFile):
    """`size` bytes, from `offset` in the file at `path`. Making one costs no system call."""

    __slots__ = ("_policy", "_whole", "offset")

    def __init__(self, root: Path, file: File, policy: FilePolicy) -> None:
        self.path, self.offset, self._whole = place_of(root, file)
        self.size = file.size
        self.sha256 = file.sha256
        self.checksums = None
        self.access = Access.MOUNTED
        self._policy = policy

    def open(self) -> BinaryIO:
        try:
            with Watched(self.path):
                descriptor = self._descriptor(cached=False)
            return open(os.dup(descriptor.number), "rb")
        except OSError as error:
            raise unreadable(self.path, error) from None

    def read_into(self, parts: Parts) -> None:
        try:
            with Watched(self.path):
                descriptor = self._descriptor(cached=True)
                if read_parts(descriptor.number, self.offset, parts):
                    return
        except OSError as error:
            raise unreadable(self.path, error) from None
        self.check_size()
        raise DataError(f"{self.path} ended too soon. {REPAIR}")

    def read_whole(self) -> bytes:
        """Afresh, since a file that is read once is not worth holding open."""
        self.check_size()
        return b"".join(blocks_at(self.path, self.offset, self.size))

    def mapping(self) -> Mapping | None:
        if self.access is not Access.MAPPED:
            return None
        key = self.path, self.offset, self.sha256, self.stamp()
        return mappings.get(key, self.open, self.offset, self.size)

    def forget(self) -> None:
        release_files()

    def check_size(self) -> None:
        self._stat()

    def _stat(self) -> os.stat_result:
        with Watched(self.path):
            is_link = bool(self._policy.within) and os.path.islink(self.path)
        if is_link:
            self._policy.check_inside(self.path)
        return check_size(self.path, self._whole)

    def _descriptor(self, cached: bool) -> Descriptor:
        opener = descriptors() if cached else Descriptor
        identity = self.sha256, self.stamp()
        if self._policy.within:
            try:
                return opener(self.path, os.O_NOFOLLOW, identity)
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
            self._policy.check_inside(self.path)
        return opener(self.path, 0, identity)


def release_files() -> None:
    """Close and unmap all that is not being read. A deleted file keeps its disk space till then."""
    descriptors().cache_clear()
    mappings.clear()
