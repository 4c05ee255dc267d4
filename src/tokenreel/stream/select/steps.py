"""Chooses one rank's rows for a run of steps."""

from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints, starts_of
from tokenreel.order.keys import derive, root_key
from tokenreel.order.permutation import permute
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.select.rows import Drawn, Rows, cut
from tokenreel.stream.select.share import Share


class Selection(NamedTuple):
    """One rank's rows for consecutive steps."""

    steps: range
    step_rows: Ints  # (steps,) how many of the rows each has
    rows: Rows


class Draw(NamedTuple):
    """The same, before the rows' tokens are looked up."""

    steps: range
    row_starts: Ints  # (steps + 1,) where each step's rows start in `drawn`
    drawn: Drawn

    @classmethod
    def of(cls, bound: BoundPlan, seed: int, steps: range, share: Share) -> "Draw":
        step_rows, positions = positions_of(bound, seed, steps, share)
        numbers = np.repeat(np.arange(steps.start, steps.stop), step_rows)
        return cls(steps, starts_of(step_rows), Drawn.at(bound, seed, positions, numbers))

    def selection(self, bound: BoundPlan, seed: int, steps: range) -> Selection:
        """Of some of its steps."""
        edges = self.row_starts[steps.start - self.steps.start :][: len(steps) + 1]
        rows = cut(bound, seed, self.drawn.part(edges[0], edges[-1]))
        return Selection(steps, edges[1:] - edges[:-1], rows)


def select(bound: BoundPlan, seed: int, steps: range, share: Share) -> Selection:
    return Draw.of(bound, seed, steps, share).selection(bound, seed, steps)


def positions_of(bound: BoundPlan, seed: int, steps: range, share: Share) -> tuple[Ints, Ints]:
    """How many rows the rank has in each step, and their positions in the global order."""
    if bound.settings.bucket_steps:
        return _bucketed(bound, seed, steps, share)
    return share.of(*bound.ordering.timeline.spans(steps))


def places_of(bound: BoundPlan, seed: int, positions: Ints) -> tuple[Ints, Ints]:
    """The inverse of `positions_of`: each one's first step, or -1 if it has none, and its row."""
    timeline = bound.ordering.timeline
    steps = timeline.steps_with(positions)
    rows = positions - timeline.spans_of(np.maximum(steps, 0))[0]
    if bound.settings.bucket_steps:
        left = np.flatnonzero(steps >= 0)
        left = left[np.argsort(steps[left])]
        drawn_for = steps[left]
        done = 0
        while done < len(left):
            group = bound.ordering.group(int(drawn_for[done]))
            own = left[done : drawn_for.searchsorted(group.stop)]
            slots = _slots(bound, seed, group)[positions[own] - timeline.start(group.start)]
            later, rows[own] = np.divmod(slots, timeline.batch_size(group.start))
            steps[own] = group.start + later
            done += len(own)
    return steps, rows


def _slots(bound: BoundPlan, seed: int, group: range) -> Ints:
    """For each position of a group in turn: how many of its rows are delivered before that one."""
    return bound.remembered(
        ("slots", seed, group), lambda: np.argsort(_bucketed(bound, seed, group, Share())[1])
    )


def _bucketed(bound: BoundPlan, seed: int, steps: range, share: Share) -> tuple[Ints, Ints]:
    """Sort each group's rows by length, cut them into steps, and permute the full steps."""
    step_rows, positions = [], []
    step = steps.start
    while step < steps.stop:
        group = bound.ordering.group(step)
        batch_size = bound.ordering.timeline.batch_size(step)
        by_length = _sorted_by_length(bound, seed, group)

        slots = np.arange(step, min(group.stop, steps.stop)) - group.start
        full = len(by_length) // batch_size
        key = derive(root_key(seed, "bucket"), group.start)
        slots[slots < full] = permute(slots[slots < full], max(full, 1), key)
        starts = slots * batch_size
        counts, places = share.of(starts, np.minimum(len(by_length) - starts, batch_size))
        step_rows.append(counts)
        positions.append(by_length[places])
        step = group.stop
    return np.concatenate(step_rows), np.concatenate(positions)


def _sorted_by_length(bound: BoundPlan, seed: int, group: range) -> Ints:
    """The positions of a group's rows, the shortest first."""
    extent = bound.ordering.timeline.extent(group)

    def sort() -> Ints:
        positions = np.arange(extent.start, extent.stop)
        lengths = cut(bound, seed, Drawn.at(bound, seed, positions)).spans.row_lengths
        return positions[np.argsort(lengths, kind="stable")]

    return bound.remembered(("group", seed, group), sort)
