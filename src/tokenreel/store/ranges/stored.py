"""A dataset's file, wherever it is kept, and a request for parts of many."""

import abc
import enum
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokenreel.arrays import Ints
from tokenreel.errors import DataError
from tokenreel.store.files import REPAIR, damaged
from tokenreel.store.ranges.mappings import Mapping

Parts = Sequence[tuple[int, memoryview]]  # each a start in a file, and memory to fill from there


class Access(enum.Enum):
    """How a file is best read."""

    MAPPED = enum.auto()
    DISK = enum.auto()  # by `pread`, which is quick unless it reaches the disk
    MOUNTED = enum.auto()  # by `pread`, where any call may wait for a network
    DISTANT = enum.auto()  # in a bucket, so with many requests at once, or from a cache


class Checksums(NamedTuple):
    """Where the checksums of a file's blocks are."""

    file: "Readable"
    start: int
    seed: int


class Readable(abc.ABC):
    """`size` bytes. Read parts of them with `read_ranges`, which checks what these methods give."""

    __slots__ = ("access", "checksums", "path", "size")
    path: str
    size: int
    checksums: Checksums | None
    access: Access

    @abc.abstractmethod
    def read_into(self, parts: Parts) -> None: ...

    @abc.abstractmethod
    def forget(self) -> None:
        """What was read was wrong. Let go of all that is held of it, so as to read it afresh."""

    def check_size(self) -> None:
        """Refuse a file that is missing or has the wrong size, where that is quick to see."""
        return

    def mapping(self) -> Mapping | None:
        """Its bytes in memory, if that is the better way to read them."""
        return None

    def request(self, parts: Parts) -> Callable[[], None]:
        """Start to read a distant file. The parts are filled by calling the result."""
        return functools.partial(self.read_into, parts)

    @property
    def piece_size(self) -> int:
        """A distant file is cached in pieces of this size."""
        return self.size

    def fetch_soon(self, piece: int, before: int) -> bool:
        """Start to cache a piece, if it has room after `before` bytes of others."""
        return False

    def stamp(self, afresh: bool = False) -> object:
        """Without checksums, a read is good if this is the same before it, and `afresh` after."""
        return None

    @abc.abstractmethod
    def mismatch(self) -> DataError:
        """The error for when it keeps giving wrong bytes."""


class StoredFile(Readable):
    """One of the files that a manifest lists."""

    __slots__ = ("sha256",)
    sha256: str

    def read_whole(self) -> bytes:
        data = bytearray(self.size)
        self.read_into([(0, memoryview(data))])
        return bytes(data)

    def mismatch(self) -> DataError:
        self.check_size()
        if not self.checksums:
            return DataError(f"{self.path} keeps changing while it is read. {REPAIR}")
        return DataError(
            f"{self.path} is damaged: a block does not match its checksum in "
            f"{self.checksums.file.path}. `tokenreel verify` says which file is bad. {REPAIR}"
        )

    def read(self) -> bytes:
        """All of it, checked by its sha256."""
        for _ in range(2):
            data = self.read_whole()
            if hashlib.sha256(data).hexdigest() == self.sha256:
                return data
            self.forget()
        raise damaged(self.path)


def on_disk(files: Sequence[Readable]) -> bool:
    return all(file.access is not Access.MOUNTED for file in files)


class Ranges(NamedTuple):
    """Stretches of bytes in some files, in the order that they are wanted. None is empty."""

    files: Sequence[Readable]
    owners: Ints  # (ranges,) indexes into `files`
    starts: Ints  # (ranges,)
    sizes: Ints  # (ranges,)
