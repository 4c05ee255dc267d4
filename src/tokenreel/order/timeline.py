"""Converts between positions in the global order, cursors and steps.

A position is that of a whole row. Where rows are delivered in k pieces, a *group* of k steps has
the same positions, and its j-th step has the j-th piece of each row. Usually k is 1.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints, ceil_div
from tokenreel.errors import UsageError
from tokenreel.order import EpochEnd
from tokenreel.order.epochs import Epochs
from tokenreel.order.mixture import MAX_POSITION


class Cursor(NamedTuple):
    """A place in a run. `offset` counts the rows of an epoch, never batches or ranks.

    With steps of 256 rows, step 3 starts at `Cursor(seed=0, epoch=0, offset=768)`.
    """

    seed: int
    epoch: int
    offset: int


def cursors_of(seed: int, epochs: Iterable[int], offsets: Iterable[int]) -> Iterator[Cursor]:
    """Many at once, without a Python call for each."""
    fields = zip(itertools.repeat(seed), epochs, offsets)
    return map(tuple.__new__, itertools.repeat(Cursor), fields)


class Resize(NamedTuple):
    """A shape of step, from the first group at or after a position; with `cut`, exactly there."""

    position: int
    batch_size: int
    cut: bool = False
    pieces: int = 1  # of a row, and so the steps in a group


class Skip(NamedTuple):
    """The groups that touch some positions, without a few steps of the first and of the last."""

    positions: range
    steps_before: int = 0
    steps_after: int = 0


class _Stretch(NamedTuple):
    """Groups of one shape, which start afresh every `period` positions."""

    first_step: int
    start: int
    batch_size: int
    period: int
    groups_per_period: int
    pieces: int
    first_row: int  # how many rows come before it, counting each piece as one

    def position(self, step: int) -> int:
        periods, within = divmod((step - self.first_step) // self.pieces, self.groups_per_period)
        return self.start + periods * self.period + within * self.batch_size

    def step_from(self, position: int) -> int:
        periods, offset = divmod(position - self.start, self.period)
        within = min(ceil_div(offset, self.batch_size), self.groups_per_period)
        return self.first_step + (periods * self.groups_per_period + within) * self.pieces

    def rows_before(self, position: int) -> int:
        return self.first_row + (position - self.start) * self.pieces


class Timeline:
    """A run's steps: which positions of the global order each one has.

    The run has rows at positions below `end`. Steps in `skips` keep their numbers, but are not
    delivered. With epochs of ten rows and steps of four:

    >>> timeline = Timeline(Epochs([(0, 10)]), [Resize(0, 4)], "partial")
    >>> timeline.span(2), timeline.cursor(seed=0, step=4)
    (range(8, 10), Cursor(seed=0, epoch=1, offset=4))

    With each row in two pieces, steps 4 and 5 share the epoch's last two rows:

    >>> timeline = Timeline(Epochs([(0, 10)]), [Resize(0, 4, pieces=2)], "partial")
    >>> timeline.span(5), timeline.cursor(seed=0, step=5)
    (range(8, 10), Cursor(seed=0, epoch=0, offset=18))
    """

    def __init__(
        self,
        epochs: Epochs,
        sizes: Sequence[Resize],
        epoch_end: EpochEnd,
        end: int = MAX_POSITION,
        skips: Sequence[Skip] = (),
    ) -> None:
        self.epochs, self.epoch_end, self.end = epochs, epoch_end, end
        self._stretches = list(_stretches(epochs, sizes, epoch_end))
        last = self._stretches[-1]
        if not last.groups_per_period:
            raise UsageError(
                f"an epoch has {last.period} rows, fewer than a global batch of "
                f"{last.batch_size}, so epoch_end='drop' would drop them all. Use a "
                "smaller batch or another epoch_end."
            )
        self._table = np.array(self._stretches).T
        self._first_steps, self._starts = self._table[:2].tolist()
        self._stops = np.minimum([*self._starts[1:], end], end)
        self._whole_rows = all(stretch.pieces == 1 for stretch in self._stretches)
        self._skips = list(map(self.steps_of, skips))

    @functools.cached_property
    def steps(self) -> int:
        """How many steps the run has."""
        steps = self.step_from(self.end)
        short = steps and len(self.span(steps - 1)) < self.batch_size(steps - 1)
        return self.group(steps - 1).start if short and self.epoch_end == "drop" else steps

    def group(self, step: int) -> range:
        """The steps that have pieces of the same rows as this one."""
        stretch = self._stretch(step)
        first = step - (step - stretch.first_step) % stretch.pieces
        return range(first, first + stretch.pieces)

    def pieces_of(self, steps: Ints) -> tuple[Ints, Ints]:
        """For each step: which piece of its rows it has, and of how many."""
        stretch = self._table[0].searchsorted(steps, "right") - 1
        own = _Stretch(*self._table[:, stretch])
        return (steps - own.first_step) % own.pieces, np.asarray(own.pieces)

    def batch_size(self, step: int) -> int:
        return self._stretch(step).batch_size

    def start(self, step: int) -> int:
        return self._stretch(step).position(step)

    def span(self, step: int) -> range:
        """The positions of a step's rows."""
        index = bisect.bisect_right(self._first_steps, step) - 1
        stretch = self._stretches[index]
        start = stretch.position(step)
        period_end = start + stretch.period - (start - stretch.start) % stretch.period
        return range(start, min(start + stretch.batch_size, period_end, int(self._stops[index])))

    def spans(self, steps: range) -> tuple[Ints, Ints]:
        """`span` for many steps at once: where each starts, and how many rows it has."""
        return self.spans_of(np.arange(steps.start, steps.stop))

    def spans_of(self, numbers: Ints) -> tuple[Ints, Ints]:
        """`spans` for steps in any order."""
        stretch = self._table[0].searchsorted(numbers, "right") - 1
        first_step, start, batch_size, period, groups, pieces, _ = self._table[:, stretch]
        periods, within = np.divmod((numbers - first_step) // pieces, groups)
        starts = start + periods * period + within * batch_size
        room = np.minimum(period - within * batch_size, self._stops[stretch] - starts)
        return starts, np.minimum(batch_size, room)

    def extent(self, steps: range) -> range:
        """The positions from the first row of some steps to the last."""
        return range(self.start(steps[0]), self.span(steps[-1]).stop)

    def step_from(self, position: int) -> int:
        """The first step of the first group that starts at or after a position."""
        return self._stretch_at(position).step_from(position)

    def steps_of(self, skip: Skip) -> range:
        first = self.step_touching(skip.positions.start) + skip.steps_before
        return range(first, self.step_from(skip.positions.stop) - skip.steps_after)

    def steps_with(self, positions: Ints) -> Ints:
        """The first step that has each position, or -1 if that is dropped or past the end."""
        stretch = self._table[1].searchsorted(positions, "right") - 1
        first_step, start, batch_size, period, groups, pieces, _ = self._table[:, stretch]
        periods, offsets = np.divmod(positions - start, period)
        within = offsets // batch_size
        steps = first_step + (periods * groups + within) * pieces
        had = (within < groups) & (steps < self.steps) & (positions < self.end)
        return np.where(had, steps, -1)

    def skipped(self, steps: Ints) -> NDArray[np.bool_]:
        found = np.zeros(len(steps), np.bool_)
        for skip in self._skips:
            found |= (skip.start <= steps) & (steps < skip.stop)
        return found

    def epoch_steps(self, epoch: int) -> range:
        """The steps that start in an epoch."""
        rows = self._epoch_rows(epoch)
        edges = (min(self._step_from_row(edge), self.steps) for edge in (rows.start, rows.stop))
        return range(*edges)

    def unskipped(self, step: int) -> int:
        """The first step from this one on that is not skipped, or else the run's end."""
        for skip in self._skips:
            if step in skip:
                step = max(min(skip.stop, self.steps), step)
        return step

    def delivered(self, steps: range) -> Iterator[range]:
        """The steps that are not skipped, in runs that each have one shape."""
        edges = sorted({*self._first_steps, *(skip.start for skip in self._skips), steps.stop})
        step, stop = steps.start, min(steps.stop, self.steps)
        while (step := self.unskipped(step)) < stop:
            run = range(step, min(edges[bisect.bisect_right(edges, step)], stop))
            yield run
            step = run.stop

    def rows(self, steps: range) -> int:
        """How many rows consecutive steps deliver."""
        return sum(
            len(run) * self.batch_size(run.start)
            if self.epoch_end == "drop"
            else self._step_rows(run[-1]).stop - self._step_rows(run.start).start
            for run in self.delivered(steps)
        )

    def step_after_rows(self, first: int, rows: int) -> int:
        """The first step with this many delivered since `first`, if all those have one shape."""
        if self.epoch_end == "drop":
            return first + ceil_div(rows, self.batch_size(first))
        return self._step_from_row(self._step_rows(first).start + rows)

    def rows_before(self, position: int) -> int:
        """The rows that the first positions make, delivered or not, counting each piece as one."""
        return self._stretch_at(position).rows_before(position)

    def dropped(self, run: range) -> tuple[range, int]:
        """Inside a run from `delivered`: where each dropped tail starts, and their length."""
        stretch, extent = self._stretch(run.start), self.extent(run)
        tail = stretch.period % stretch.batch_size if self.epoch_end == "drop" else 0
        period_end = extent.start + stretch.period - (extent.start - stretch.start) % stretch.period
        return range(period_end - tail, extent.stop if tail else 0, stretch.period), tail

    def window(self, step: int, size: int, cuts: Sequence[int]) -> range:
        """The window of up to `size` steps around a step.

        Windows start afresh at each step in `cuts`, and, except under `carry`, at each epoch.
        """
        if self.epoch_end == "carry":
            bounds = range(self.steps)
        else:
            bounds = self.epoch_steps(self.epochs.place(self.start(step))[0])
        start = max([bounds.start, *(cut for cut in cuts if cut <= step)])
        first = step - (step - start) % size
        return range(first, min([first + size, bounds.stop, *(cut for cut in cuts if cut > step)]))

    def cursor(self, seed: int, step: int) -> Cursor:
        if self._whole_rows:
            return Cursor(seed, *self.epochs.place(self.start(step)))
        stretch = self._stretch(step)
        row = self._step_rows(step).start
        epoch, _ = self.epochs.place(stretch.start + (row - stretch.first_row) // stretch.pieces)
        return Cursor(seed, epoch, row - self._epoch_rows(epoch).start)

    def cursors(self, seed: int, steps: range) -> list[Cursor]:
        """Where each of these steps starts, and then where the run goes on."""
        following = self.cursor(seed, self.unskipped(steps.stop))
        if not self._whole_rows:
            return [*(self.cursor(seed, step) for step in steps), following]
        epochs, offsets = self.epochs.places(self.spans(steps)[0])
        return [*cursors_of(seed, epochs.tolist(), offsets.tolist()), following]

    def step_at(self, cursor: Cursor) -> int:
        """The step that starts at a cursor. Either end of an epoch names the next step to start."""
        _, epoch, offset = cursor
        rows = self._epoch_rows(max(epoch, 0))
        if epoch < 0 or not 0 <= offset <= len(rows):
            raise UsageError(
                f"there is no offset {offset} in epoch {epoch}. Epochs count from 0, "
                f"and that one has {len(rows)} rows."
            )
        row = rows.start + offset
        step = self._step_from_row(row)
        if step > self.steps:
            raise UsageError(
                f"epoch {epoch}, offset {offset} is past the end of the run, "
                f"which has {self.steps} steps."
            )
        if offset not in (0, len(rows)) and row in self._step_rows(step - 1):
            before, after = self.cursor(0, step - 1), self.cursor(0, step)
            raise UsageError(
                f"epoch {epoch}, offset {offset} is inside a step. Use epoch {before.epoch}, "
                f"offset {before.offset}, or epoch {after.epoch}, offset {after.offset}."
            )
        return step

    def _stretch(self, step: int) -> _Stretch:
        return self._stretches[bisect.bisect_right(self._first_steps, step) - 1]

    def _stretch_at(self, position: int) -> _Stretch:
        return self._stretches[bisect.bisect_right(self._starts, position) - 1]

    def step_touching(self, position: int) -> int:
        """The first step that has a position, or comes after it."""
        step = self.step_from(position)
        return self.group(step - 1).start if step and position < self.span(step - 1).stop else step

    # A cursor counts rows as they are delivered, so these count each piece as a row.

    def _epoch_rows(self, epoch: int) -> range:
        positions = self.epochs.span(epoch)
        return range(self.rows_before(positions.start), self.rows_before(positions.stop))

    def _step_rows(self, step: int) -> range:
        positions = self.span(step)
        first = self.rows_before(positions.start) + (step - self.group(step).start) * len(positions)
        return range(first, first + len(positions))

    def _step_from_row(self, row: int) -> int:
        """The first step that starts at or after a row."""
        later = bisect.bisect_right(self._stretches, row, key=lambda stretch: stretch.first_row)
        stretch = self._stretches[later - 1]
        first = self.step_touching(stretch.start + (row - stretch.first_row) // stretch.pieces)
        rows = self._step_rows(first)
        return first + max(ceil_div(row - rows.start, len(rows) or 1), 0)


def _stretches(epochs: Epochs, sizes: Sequence[Resize], epoch_end: EpochEnd) -> Iterator[_Stretch]:
    step = position = row = 0
    size = sizes[0]
    coming = list(sizes[:0:-1])
    while position < MAX_POSITION:
        epoch, offset = epochs.place(position)
        period, stop = len(epochs.span(epoch)) - offset, epochs.next_change(position)
        if epoch_end == "carry":
            period, stop = 2 * MAX_POSITION, MAX_POSITION
        elif offset:
            stop = position + period
        batch_size = size.batch_size
        groups = period // batch_size if epoch_end == "drop" else ceil_div(period, batch_size)
        stretch = _Stretch(step, position, batch_size, period, groups, size.pieces, row)
        if coming:
            at = max(coming[-1].position, position)
            if groups and not coming[-1].cut:
                cuts = (later.position for later in coming if later.cut)
                at = min(stretch.position(stretch.step_from(at)), *cuts, MAX_POSITION)
            if at <= stop:
                stop, size = at, coming.pop()
        if stop > position:
            yield stretch
        step, row, position = stretch.step_from(stop), stretch.rows_before(stop), stop
