"""Operations on arrays of integers, which the order, the store and the stream all use."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

NONE: Ints = np.empty(0, np.int64)
NO_STRETCHES: Ints = np.empty((0, 2), np.int64)

_Whole = TypeVar("_Whole", int, Ints)


def ceil_div(dividend: _Whole, divisor: _Whole | int) -> _Whole:
    """Division, rounded up.

    >>> ceil_div(7, 2)
    4
    """
    return -(-dividend // divisor)


def starts_of(lengths: Sequence[int] | Ints) -> Ints:
    """The running total of `lengths`, from zero.

    >>> starts_of([3, 1, 2]).tolist()
    [0, 3, 4, 6]
    """
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=starts[1:], dtype=np.int64)
    return starts


def ranges(firsts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Each `range(first, first + count)`, end to end: every element's range, and its value.

    >>> owners, values = ranges(np.array([10, 20]), np.array([2, 3]))
    >>> owners.tolist(), values.tolist()
    ([0, 0, 1, 1, 1], [10, 11, 20, 21, 22])
    """
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (firsts - starts_of(counts)[:-1])[owners]


def between(edges: Ints) -> Ints:
    """The stretch from each edge to the next.

    >>> between(np.array([0, 3, 4])).tolist()
    [[0, 3], [3, 4]]
    """
    return np.stack([edges[:-1], edges[1:]], axis=1)


def clipped(stretches: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """The parts of sorted stretches that lie in each of some windows: their windows, and they.

    >>> owners, parts = clipped(np.array([[2, 7]]), np.array([0, 4]), np.array([4, 9]))
    >>> owners.tolist(), parts.tolist()
    ([0, 1], [[2, 4], [4, 7]])
    """
    firsts = stretches[:, 1].searchsorted(starts, "right")
    owners, which = ranges(firsts, stretches[:, 0].searchsorted(stops) - firsts)
    return owners, np.clip(stretches[which], starts[owners, None], stops[owners, None])


def groups(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, and the indexes that have it.

    >>> [(key, where.tolist()) for key, where in groups(np.array([7, 2, 7]))]
    [(2, [1]), (7, [0, 2])]
    """
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False)


def by_shard(starts: Ints, values: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """Group values by their shard: its number, their indexes, and their offsets in it."""
    for shard, where in groups(starts.searchsorted(values, "right") - 1):
        yield shard, where, values[where] - starts[shard]


def bounded_parts(sizes: Ints, most: int) -> list[slice]:
    """Consecutive items in parts, each of which passes `most` in total only by its last item.

    >>> [(part.start, part.stop) for part in bounded_parts(np.array([3, 3, 9, 1]), most=5)]
    [(0, 2), (2, 3), (3, 4)]
    """
    starts = starts_of(sizes)
    if starts[-1] <= most:
        return [slice(0, len(sizes))]
    firsts = np.flatnonzero(np.diff(starts[:-1] // most, prepend=-1)).tolist()
    return list(map(slice, firsts, [*firsts[1:], len(sizes)]))


def joined(data: NDArray[np.uint8], starts: Ints, sizes: Ints) -> NDArray[np.uint8]:
    """A copy of some stretches of `data`, end to end.

    >>> joined(np.arange(9, dtype=np.uint8), np.array([6, 1]), np.array([1, 2])).tolist()
    [6, 1, 2]
    >>> joined(np.arange(9, dtype=np.uint8), np.array([6, 1, 0]), np.array([2, 2, 1])).tolist()
    [6, 7, 1, 2, 0]
    """
    places = starts_of(sizes)
    width = int(sizes.max())
    regular = (sizes == width) & (places[:-1] % width == 0)
    if np.count_nonzero(regular) * 2 <= len(sizes):
        stretches = map(slice, starts.tolist(), (starts + sizes).tolist())
        return np.frombuffer(bytearray().join(map(data.data.__getitem__, stretches)), np.uint8)
    # Most are rows of one width, which numpy copies in one call while other threads run.
    sources = np.zeros(ceil_div(int(places[-1]), width), np.int64)
    sources[places[:-1][regular] // width] = starts[regular]
    windows: Any = np.ndarray((len(data) - width + 1, width), np.uint8, data, strides=(1, 1))
    copy: NDArray[np.uint8] = windows[sources].reshape(-1)[: places[-1]]
    for other in np.flatnonzero(~regular).tolist():
        copy.data[places[other] : places[other + 1]] = data.data[starts[other] :][: sizes[other]]
    return copy


def scatter(data: NDArray[Any], into: NDArray[Any], starts: Ints, lengths: Ints) -> None:
    """Cut `data` into parts of these lengths, and copy each to its start in `into`."""
    done = 0
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        into[start : start + length] = data[done : done + length]
        done += length
