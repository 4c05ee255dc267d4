"""A whole run's mixture: one `Mixture` after another, with each source's count carried over."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints
from tokenreel.order.mixture import MAX_POSITION, Mixture
from tokenreel.order.passes import Passes


class _Stretch(NamedTuple):
    start: int
    stop: int
    mixture: Mixture
    before: Ints  # rows that each source gave before `start`


class Mix(NamedTuple):
    """From `start` on: each source's weight, and how many rows it has."""

    start: int
    weights: tuple[int, ...]
    sizes: tuple[int, ...]


class Blend:
    """Follows `mixes`, and makes at most `most_passes` over each source.

    Where a source would pass its limit, the run ends if `stop` is set. Otherwise the rest carry on
    in their own proportions, and the run ends when none is left.
    """

    def __init__(self, mixes: Sequence[Mix], most_passes: int, stop: bool) -> None:
        self._stretches: list[_Stretch] = []
        everyone = np.arange(len(mixes[0].sizes))
        self._total = np.zeros_like(everyone)
        self.passes = Passes(len(everyone), most_passes)
        self.end = 0
        phase_ends = [mix.start for mix in mixes[1:]] + [MAX_POSITION]
        for (_, weights, sizes), phase_end in zip(mixes, phase_ends, strict=True):
            self.passes.grow(self._total, np.array(sizes))
            while self.end < phase_end:
                left = self.passes.limits - self._total
                live = np.array(weights) * (stop | (left > 0))
                if not live.any():
                    return
                mixture = Mixture(live.tolist())
                rows = min(phase_end - self.end, int(mixture.positions(everyone, left).min()))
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

    def positions(self, sources: Ints, draws: Ints) -> Ints:
        """The inverse of `draw`: where each source gives that row, or MAX_POSITION if never."""
        found = np.full_like(draws, MAX_POSITION)
        for start, stop, mixture, before in self._stretches:
            since = draws - before[sources]
            if len(left := np.flatnonzero((since >= 0) & (found == MAX_POSITION))):
                positions = start + mixture.positions(sources[left], since[left])
                found[left] = np.where(positions < stop, positions, MAX_POSITION)
        return found
