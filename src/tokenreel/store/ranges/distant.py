"""Reads ranges of files in a bucket. All are asked for before any is waited for."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.arrays import ranges as counted
from tokenreel.store.ranges import pread
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.ranges.stored import Access, Ranges, Readable


def suits(files: Sequence[Readable]) -> bool:
    return any(file.access is Access.DISTANT for file in files)


def fill(ranges: Ranges, data: NDArray[np.uint8], places: Ints) -> None:
    """Put each range at its place in `data`. A run may also have sources on a disk."""
    visits = pread.visits(ranges, data, places, most_parts=len(places))
    visits.sort(key=lambda visit: visit[0].path)  # a copy may hold its own checksums
    requested = [file.request(parts) for file, parts in visits if file.access is Access.DISTANT]
    in_flight(pread.visit, [visit for visit in visits if visit[0].access is not Access.DISTANT])
    for finish in requested:
        finish()


def announce(ranges: Ranges) -> None:
    """Start to cache the pieces that hold these, in order, as far as there is room."""
    piece_sizes = np.array([file.piece_size for file in ranges.files])[ranges.owners]
    firsts = ranges.starts // piece_sizes
    which, pieces = counted(firsts, (ranges.starts + ranges.sizes - 1) // piece_sizes - firsts + 1)
    before = 0
    for owner, piece in dict.fromkeys(
        zip(ranges.owners[which].tolist(), pieces.tolist(), strict=True)
    ):
        file = ranges.files[owner]
        if file.access is Access.DISTANT:
            if not file.fetch_soon(piece, before):
                return
            before += file.piece_size
