"""A whole run's mixture: one `Mixture` after another, with each source's count carried over."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenreel.order.keys import Ints
from tokenreel.order.mixture import MAX_POSITION, Mixture


class _Stretch(NamedTuple):
    start: int
    stop: int
    mixture: Mixture
    before: Ints  # rows that each source gave before `start`


class Blend:
    """Follows `phases` of (start, weights), and takes at most `limits[i]` rows from source i.

    Where a source would pass its limit, the run ends if `stop` is set. Otherwise the rest carry on
    in their own proportions, and the run ends when none is left.
    """

    def __init__(
        self, phases: Sequence[tuple[int, Sequence[int]]], limits: Ints, stop: bool
    ) -> None:
        self._stretches: list[_Stretch] = []
        self._total = np.zeros_like(limits)
        self.end = 0
        phase_ends = [start for start, _ in phases[1:]] + [MAX_POSITION]
        for (_, weights), phase_end in zip(phases, phase_ends, strict=True):
            while self.end < phase_end:
                left = limits - self._total
                live = np.array(weights) * (stop | (left > 0))
                if not live.any():
                    return
                mixture = Mixture(live.tolist())
                rows = min(phase_end - self.end, int(mixture.positions(left).min()))
                if rows == 0:
                    return
                self._stretches.append(_Stretch(self.end, self.end + rows, mixture, self._total))
                self._total = self._total + mixture.counts(rows)
                self.end += rows
                if stop and self.end < phase_end:
                    return

    def draw(self, positions: Ints) -> tuple[Ints, Ints]:
        """For each position: its source, and how many rows that source gave before it."""
        sources, draws = np.empty_like(positions), np.empty_like(positions)
        first, last = int(positions.min(initial=MAX_POSITION)), int(positions.max(initial=0))
        for start, stop, mixture, before in self._stretches:
            if start <= last and first < stop:
                here = (start <= positions) & (positions < stop)
                source, draw = mixture.draw(positions[here] - start)
                sources[here], draws[here] = source, draw + before[source]
        return sources, draws

    def counts(self, position: int) -> Ints:
        """How many of the first `position` rows each source gives."""
        for start, stop, mixture, before in self._stretches:
            if position < stop:
                return before + mixture.counts(position - start)
        return self._total

    def positions(self, draws: Ints) -> Ints:
        """The inverse of `draw`: where source i gives row `draws[i]`, or MAX_POSITION if never."""
        found = np.full_like(draws, MAX_POSITION)
        for start, stop, mixture, before in self._stretches:
            positions = start + mixture.positions(np.maximum(draws - before, 0))
            found = np.where((draws >= before) & (positions < stop), positions, found)
        return found
