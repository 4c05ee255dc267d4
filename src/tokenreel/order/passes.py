"""Which pass a source's n-th row belongs to, for sources that may grow during a run.

A pass keeps the rows that it began with. Rows that are added meanwhile follow it as a segment of
their own, and later passes cover all.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints, ceil_div
from tokenreel.order.mixture import MAX_POSITION


class Segment(NamedTuple):
    """The ids from `low` up to `low + size`, drawn from `first_draw` on, as part of one pass."""

    first_draw: int
    number: int  # of the pass
    low: int
    size: int


class Passes:
    """The passes that a run makes over each of its sources, as a list of segments for each.

    A segment repeats, as one pass after another, until its source's next segment starts.

    >>> passes = Passes(sources=1, most=3)
    >>> passes.grow(drawn=np.array([0]), sizes=np.array([10]))
    >>> passes.number(source=0, draw=25), passes.limits.tolist()
    (2, [30])
    """

    def __init__(self, sources: int, most: int) -> None:
        self._most, self._segments = most, [[Segment(0, 0, 0, 0)] for _ in range(sources)]
        self._sizes = np.zeros(sources, np.int64)
        self.limits = np.zeros(sources, np.int64)  # the draws after which each is exhausted

    def grow(self, drawn: Ints, sizes: Ints) -> None:
        """Sources have these sizes, now that they have given `drawn` rows."""
        for source in np.flatnonzero(sizes > self._sizes).tolist():
            segments, size = self._segments[source], int(sizes[source])
            draw, number, _, old = segments[-1]
            if (since := int(drawn[source]) - draw) > 0:
                begun = ceil_div(since, old)
                draw, number = draw + begun * old, number + begun
            else:
                segments.pop()
            if drawn[source] < draw or number == self._most:
                segments.append(Segment(draw, number - 1, old, size - old))
                draw += size - old
            segments.append(Segment(draw, number, 0, size))
            self._sizes[source] = size
            self.limits[source] = self.draws_in(source, self._most)

    def draws_in(self, source: int, passes: int) -> int:
        """How many rows a source gives in its first passes."""
        whole = [s for s in self._segments[source] if not s.low and s.number <= passes]
        draw, number, _, size = whole[-1]
        added = sum(s.size for s in self._segments[source] if s.low and number <= s.number < passes)
        return min(draw + (passes - number) * size + added, MAX_POSITION)

    def done(self, source: int, draws: float) -> float:
        """How many passes a source's first rows make."""
        number = self.number(source, int(draws))
        first, stop = self.draws_in(source, number), self.draws_in(source, number + 1)
        return (number * (stop - first) + draws - first) / max(stop - first, 1)

    def number(self, source: int, draw: int) -> int:
        return int(self.find(np.array([source]), np.array([draw]))[0][0])

    def find(self, sources: Ints, draws: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """For each draw: its pass, its segment's lowest id and size, and its place there."""
        keys, table = self._table
        if len(keys) > len(self._segments):
            sources = keys.searchsorted(sources * (2 * MAX_POSITION) + draws, "right") - 1
        first_draws, numbers, lows, sizes = table.take(sources, axis=1)
        repeats, places = np.divmod(draws - first_draws, np.maximum(sizes, 1))
        return numbers + repeats, lows, sizes, places

    def covering(self, source: int, draws: range) -> Iterator[tuple[Segment, int]]:
        """The segments that may have one of these draws: each first one, and how often it comes."""
        segments = self._segments[source]
        stops = [segment.first_draw for segment in segments[1:]] + [MAX_POSITION]
        for (draw, number, low, size), stop in zip(segments, stops, strict=True):
            if size:
                passed = max(draws.start - draw, 0) // size
                first = draw + passed * size
                if times := len(range(first, min(stop, draws.stop), size)):
                    yield Segment(first, number + passed, low, size), times

    @functools.cached_property
    def _table(self) -> tuple[Ints, Ints]:
        owners = np.repeat(np.arange(len(self._segments)), [len(s) for s in self._segments])
        table = np.array([segment for segments in self._segments for segment in segments]).T.copy()
        return owners * (2 * MAX_POSITION) + table[0], table
