"""Reads ranges of files through mapped memory."""

import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.errors import DataError
from tokenreel.store.files import REPAIR
from tokenreel.store.mappings import Mapping, gather, gather_is_safe, will_need
from tokenreel.store.stored import Ranges, Stamp, StoredFile

_ATTEMPTS = 3  # a file that changed may have been replaced by a good copy


class MappedReader:
    """A `RangeReader` that copies from mappings, and then checks that no file has changed."""

    distant = False

    def read(self, ranges: Ranges) -> NDArray[np.uint8]:
        for _ in range(_ATTEMPTS):
            mapped = _Mapped(ranges.files)
            if not gather_is_safe() and mapped.changed():
                continue
            data = gather(mapped.addresses(ranges), ranges.sizes)
            if not mapped.changed() and data is not None:
                return data
        folder = os.path.dirname(ranges.files[0].path)
        raise DataError(f"the disk failed to read a shard in or near {folder}. {REPAIR}")

    def announce(self, ranges: Ranges) -> None:
        mapped = _Mapped(ranges.files)
        will_need(mapped.addresses(ranges), ranges.sizes)


class _Mapped:
    """Files in memory. Their addresses are valid for as long as this is held."""

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self._held: list[tuple[StoredFile, Mapping, Stamp]] = [
            (file, *file.mapping(scattered=True)) for file in files
        ]

    def addresses(self, ranges: Ranges) -> Ints:
        bases = [mapping.address + file.offset for file, mapping, _ in self._held]
        return np.array(bases, np.int64)[ranges.owners] + ranges.starts

    def changed(self) -> int:
        """How many are not as they were mapped. Each is looked at, so one retry serves all."""
        return sum(file.check() != stamp for file, _, stamp in self._held)
