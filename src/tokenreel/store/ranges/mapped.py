"""Reads ranges through mapped memory: one system call for a thousand, if they are in memory."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.store.ranges.mappings import Mapping, gather, will_need
from tokenreel.store.ranges.stored import Ranges, Readable
from tokenreel.store.watch import Watched


def suits(files: Sequence[Readable]) -> bool:
    return bool(_mappings(files))


def fill(ranges: Ranges, data: NDArray[np.uint8], places: Ints) -> bool:
    """Put each range at its place in `data`. False if they cannot all be read this way."""
    if not (held := _mappings(ranges.files)):
        return False
    spans = np.stack([_addresses(held, ranges), ranges.sizes], axis=1)
    gaps = np.flatnonzero(places[1:] != (places + ranges.sizes)[:-1]) + 1
    with _watched(ranges.files):
        return all(
            gather(spans[first:stop], data[places[first] :])
            for first, stop in itertools.pairwise([0, *gaps.tolist(), len(spans)])
        )


def announce(ranges: Ranges) -> None:
    if held := _mappings(ranges.files):
        with _watched(ranges.files):
            will_need(_addresses(held, ranges), ranges.sizes)


def announce_whole(files: Sequence[Readable]) -> None:
    """For small files. One long read costs a disk far less than a page for each row."""
    for mapping in _mappings(files):
        mapping.will_need_all()


def _watched(files: Sequence[Readable]) -> Watched:
    return Watched(files[0].path, others=len(files) - 1)


def _mappings(files: Sequence[Readable]) -> list[Mapping]:
    """Of all the files, or of none. Their addresses are valid for as long as these are held."""
    held = []
    for file in files:
        if not (mapping := file.mapping()):
            return []
        held.append(mapping)
    return held


def _addresses(held: Sequence[Mapping], ranges: Ranges) -> Ints:
    return np.array([mapping.address for mapping in held], np.int64)[ranges.owners] + ranges.starts
