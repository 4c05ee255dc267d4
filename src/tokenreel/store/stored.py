"""A dataset's file, wherever it is kept, and the one interface for reading parts of many."""

import abc
import hashlib
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.store.files import damaged
from tokenreel.store.mappings import Mapping

Stamp = tuple[int, int, int]


class StoredFile(abc.ABC):
    """`size` bytes, from `offset` in the file at `path`."""

    __slots__ = ()
    path: str
    size: int
    sha256: str
    offset = 0
    reader: "RangeReader"  # for files of this kind

    @abc.abstractmethod
    def check(self) -> Stamp:
        """What was copied from a mapping is good if this then gives the mapping's stamp."""

    @abc.abstractmethod
    def open(self) -> BinaryIO: ...

    @abc.abstractmethod
    def mapping(self, scattered: bool = False) -> tuple[Mapping, Stamp]:
        """Of the whole file. `scattered` is for `gather`, and is not checked until afterwards."""

    def view(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """For reading in place. Touching a part that is cut off later kills the process."""
        return np.asarray(self.mapping()[0])[self.offset :][: self.size].view(dtype)

    def read(self) -> bytes:
        with self.open() as file:
            data = file.read()
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise damaged(self.path)
        return data


class Ranges(NamedTuple):
    """Stretches of bytes in some files, in the order that they are wanted."""

    files: Sequence[StoredFile]
    owners: Ints  # (ranges,) indexes into `files`
    starts: Ints  # (ranges,)
    sizes: Ints  # (ranges,)


class RangeReader(Protocol):
    """Reads ranges of files of one kind. When to read ahead is the caller's decision."""

    distant: bool  # a range that was not announced long before is slow to read

    def read(self, ranges: Ranges) -> NDArray[np.uint8]:
        """The bytes, end to end. A file that is not as recorded gives a `DataError`."""

    def announce(self, ranges: Ranges) -> None:
        """Start to bring in as many of these as there is room for, and return without waiting."""
