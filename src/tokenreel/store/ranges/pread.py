"""Reads ranges with a system call each. That suits scattered rows, and network file systems."""

import functools
import os
import resource
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.errors import DataError
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.ranges.stored import Parts, Ranges, Readable, on_disk

_MOST_OPEN = 512  # more would push the program's own descriptors past what `select` can watch
_MOST_PARTS = 8  # of one file, read in turn

Visit = tuple[Readable, Parts]


def fill(ranges: Ranges, data: NDArray[np.uint8], places: Ints) -> None:
    """Put each range at its place in `data`."""
    in_flight(visit, visits(ranges, data, places, _MOST_PARTS), on_disk(ranges.files))


def visits(ranges: Ranges, data: NDArray[np.uint8], places: Ints, most_parts: int) -> list[Visit]:
    memory = data.data
    found: list[Visit] = []
    latest: dict[int, list[tuple[int, memoryview]]] = {}
    columns = ranges.owners, ranges.starts, places, places + ranges.sizes
    for owner, start, place, stop in zip(*(column.tolist() for column in columns), strict=True):
        parts = latest.get(owner)
        if not parts or len(parts) == most_parts:
            parts = latest[owner] = []
            found.append((ranges.files[owner], parts))
        parts.append((start, memory[place:stop]))
    return found


def visit(wanted: Visit) -> None:
    file, parts = wanted
    try:
        file.read_into(parts)
    except DataError:  # what was held open may have been replaced since
        file.forget()
        file.read_into(parts)


def read_parts(descriptor: int, offset: int, parts: Parts) -> bool:
    """False if the file ends too soon."""
    for start, memory in parts:
        while (got := os.preadv(descriptor, [memory], offset + start)) < len(memory):
            if not got:
                return False
            start += got
            memory = memory[got:]
    return True


class Descriptor:
    """An open file. It is closed once neither the cache nor any reader holds it."""

    __slots__ = ("number",)

    def __init__(self, path: str, flags: int, identity: object) -> None:
        """`identity` tells this file from another that had its name."""
        self.number = -1
        self.number = os.open(path, os.O_RDONLY | flags)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


@functools.cache
def descriptors() -> "functools._lru_cache_wrapper[Descriptor]":
    """Opens files, and keeps the latest open, since on a network each `open` is a round trip."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    unlimited = allowed == resource.RLIM_INFINITY
    return functools.lru_cache(_MOST_OPEN if unlimited else min(allowed // 4, _MOST_OPEN))(
        Descriptor
    )
