"""Reads ranges of files, and gives only bytes that are as they were written."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints, bounded_parts, ceil_div, joined, starts_of
from tokenreel.arrays import ranges as counted
from tokenreel.store.checksums import BLOCK, CHECKSUM, Hashes, hash_blocks, seeded
from tokenreel.store.ranges import distant, mapped, pread
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.ranges.scratch import scratch
from tokenreel.store.ranges.stored import Ranges, Readable, on_disk

_ATTEMPTS = 3  # a bad file may have been replaced by a good copy
_MOST_BYTES = 2**24  # of blocks, read at once
_FILE_SHIFT = 40  # a block's key is its file's index, above this many bits for its own number

_Read = tuple[NDArray[np.uint8], list[Readable]]  # bytes, and the files that make them suspect


def read_ranges(ranges: Ranges) -> NDArray[np.uint8]:
    """The bytes, end to end. A file that is not as recorded gives a `DataError`."""
    parts = bounded_parts(ranges.sizes + BLOCK, _MOST_BYTES)
    if len(parts) == 1:
        return _read_until_good(ranges)
    edges = starts_of(ranges.sizes)
    data = np.empty(edges[-1], np.uint8)
    for part in parts:
        used, owners = np.unique(ranges.owners[part], return_inverse=True)
        files = [ranges.files[owner] for owner in used.tolist()]
        some = Ranges(files, owners, ranges.starts[part], ranges.sizes[part])
        data[edges[part.start] : edges[part.stop]] = _read_until_good(some)
    return data


def read_range(file: Readable, start: int, size: int) -> NDArray[np.uint8]:
    return read_ranges(Ranges([file], np.array([0]), np.array([start]), np.array([size])))


def announce(ranges: Ranges) -> None:
    """Start to bring in as many of these as there is room for, and return without waiting."""
    if mapped.suits(ranges.files):
        mapped.announce(ranges)
        mapped.announce_whole([file.checksums.file for file in ranges.files if file.checksums])
    elif distant.suits(ranges.files):
        distant.announce(ranges)


def _read_until_good(ranges: Ranges) -> NDArray[np.uint8]:
    tracked = [file for file in ranges.files if not file.checksums]
    read = _unchecked if len(tracked) == len(ranges.files) else _checked
    for _ in range(_ATTEMPTS):
        before = in_flight(lambda file: file.stamp(), tracked, on_disk(tracked))
        data, suspects = read(ranges)
        after = in_flight(lambda file: file.stamp(afresh=True), tracked, on_disk(tracked))
        suspects += (f for f, old, new in zip(tracked, before, after, strict=True) if old != new)
        if not suspects:
            return data
        for file in suspects:
            file.forget()
            if file.checksums:
                file.checksums.file.forget()
    raise suspects[0].mismatch()


def _unchecked(ranges: Ranges) -> _Read:
    places = starts_of(ranges.sizes)
    data = np.empty(places[-1], np.uint8)
    _fill(ranges, data, places[:-1])
    return data, []


def _checked(ranges: Ranges) -> _Read:
    runs = _Runs.covering(ranges)
    wanted = runs.with_checksums()
    count = len(runs.owners)
    block_starts = starts_of(runs.blocks)
    size = int(block_starts[-1]) * BLOCK
    run_places = block_starts[:-1] * BLOCK
    checksum_places = size + starts_of(wanted.sizes[count:])

    with scratch(checksum_places[-1]) as (data, blocks):
        for run in np.flatnonzero(wanted.sizes[:count] % BLOCK).tolist():  # a file's last block
            data[run_places[run] + wanted.sizes[run] : block_starts[run + 1] * BLOCK] = 0
        _fill(wanted, data, np.concatenate([run_places, checksum_places[:-1]]))
        wrong = runs.mismatched(hash_blocks(blocks[: block_starts[-1]]), data[size:].view(CHECKSUM))
        places = (run_places - runs.firsts * BLOCK)[runs.of_range] + ranges.starts
        return joined(data, places, ranges.sizes), wrong


def _fill(ranges: Ranges, data: NDArray[np.uint8], places: Ints) -> None:
    """`pread` says why, if mapped memory cannot be read."""
    if not mapped.fill(ranges, data, places):
        (distant if distant.suits(ranges.files) else pread).fill(ranges, data, places)


class _Runs(NamedTuple):
    """The blocks that some ranges lie in, each once, as runs of neighbours."""

    ranges: Ranges
    owners: Ints  # (runs,) indexes into the ranges' files
    firsts: Ints  # (runs,) block numbers
    blocks: Ints  # (runs,)
    checked: NDArray[np.bool_]  # (runs,) whether its file has checksums
    of_range: Ints  # (ranges,) the run that holds each

    @classmethod
    def covering(cls, ranges: Ranges) -> "_Runs":
        bases = ranges.owners << _FILE_SHIFT
        firsts = bases + ranges.starts // BLOCK
        order = np.argsort(firsts)
        firsts = firsts[order]
        stops = (bases + ceil_div(ranges.starts + ranges.sizes, BLOCK))[order]
        reach = np.maximum.accumulate(stops)
        begins = np.append(True, firsts[1:] > reach[:-1])
        of_range = np.empty_like(order)
        of_range[order] = np.cumsum(begins) - 1
        keys = firsts[begins]
        blocks = reach[np.append(begins[1:], True)] - keys
        owners, numbers = np.divmod(keys, 1 << _FILE_SHIFT)
        checked = np.array([bool(file.checksums) for file in ranges.files])[owners]
        return cls(ranges, owners, numbers, blocks, checked, of_range)

    def mismatched(self, hashes: Hashes, checksums: Hashes) -> list[Readable]:
        """The files with a wrong block, given each block's hash, and the checksums that exist."""
        files = self.ranges.files
        run_of, numbers = counted(self.firsts, self.blocks)
        covered = self.checked[run_of]
        owners = self.owners[run_of][covered]
        seeds = np.array(
            [file.checksums.seed if file.checksums else 0 for file in files], np.uint64
        )
        wrong = seeded(hashes[covered], seeds[owners], numbers[covered]) != checksums
        return [files[owner] for owner in set(owners[wrong].tolist())]

    def with_checksums(self) -> Ranges:
        """The bytes of each run, and then the checksums of those that have them."""
        files = self.ranges.files
        starts = self.firsts * BLOCK
        file_sizes = np.array([file.size for file in files])
        sizes = np.minimum(self.blocks * BLOCK, file_sizes[self.owners] - starts)

        holders = [file.checksums.file if file.checksums else file for file in files]
        offsets = np.array([file.checksums.start if file.checksums else 0 for file in files])
        owners = self.owners[self.checked]
        checksum_starts = offsets[owners] + self.firsts[self.checked] * CHECKSUM.itemsize
        return Ranges(
            [*files, *holders],
            np.concatenate([self.owners, owners + len(files)]),
            np.concatenate([starts, checksum_starts]),
            np.concatenate([sizes, self.blocks[self.checked] * CHECKSUM.itemsize]),
        )
