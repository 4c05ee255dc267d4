"""Divides the global order into epochs, whose length changes when a run takes in more data."""

import bisect
from collections.abc import Sequence

import numpy as np

from tokenreel.arrays import Ints, ceil_div
from tokenreel.order.mixture import MAX_POSITION


class Epochs:
    """`lengths` are (position, rows). Each applies to the epochs that start there or later."""

    def __init__(self, lengths: Sequence[tuple[int, int]]) -> None:
        self._starts, self._numbers, self._lengths = [0], [0], [lengths[0][1]]
        for position, rows in lengths[1:]:
            passed = max(ceil_div(position - self._starts[-1], self._lengths[-1]), 0)
            self._starts.append(self._starts[-1] + passed * self._lengths[-1])
            self._numbers.append(self._numbers[-1] + passed)
            self._lengths.append(rows)

    def span(self, epoch: int) -> range:
        """The positions of an epoch's rows."""
        i = bisect.bisect_right(self._numbers, epoch) - 1
        start = self._starts[i] + (epoch - self._numbers[i]) * self._lengths[i]
        return range(start, start + self._lengths[i])

    def place(self, position: int) -> tuple[int, int]:
        """The epoch and offset of a position."""
        i = bisect.bisect_right(self._starts, position) - 1
        passed, offset = divmod(position - self._starts[i], self._lengths[i])
        return self._numbers[i] + passed, offset

    def places(self, positions: Ints) -> tuple[Ints, Ints]:
        """`place` for many positions."""
        table = np.array([self._starts, self._numbers, self._lengths])
        starts, numbers, lengths = table[:, table[0].searchsorted(positions, "right") - 1]
        passed, offsets = np.divmod(positions - starts, lengths)
        return numbers + passed, offsets

    def next_change(self, position: int) -> int:
        """Where the first epoch of another length may start."""
        i = bisect.bisect_right(self._starts, position)
        return self._starts[i] if i < len(self._starts) else MAX_POSITION
