"""Converts between positions in the global order, cursors and steps."""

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
    """A place in a run. `offset` counts rows of the global order, never batches or ranks.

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
    """A batch size, from the first step at or after a position, or with `cut`, exactly there."""

    position: int
    batch_size: int
    cut: bool = False


class _Stretch(NamedTuple):
    """Steps of one size, which start afresh every `period` rows."""

    first_step: int
    start: int
    batch_size: int
    period: int
    steps_per_period: int

    def position(self, step: int) -> int:
        periods, within = divmod(step - self.first_step, self.steps_per_period)
        return self.start + periods * self.period + within * self.batch_size

    def step_from(self, position: int) -> int:
        periods, offset = divmod(position - self.start, self.period)
        within = min(ceil_div(offset, self.batch_size), self.steps_per_period)
        return self.first_step + periods * self.steps_per_period + within


class Timeline:
    """A run's steps: which positions of the global order each one has.

    The run has rows at positions below `end`. Steps that touch a range in `skips` keep their
    numbers, but are not delivered. With epochs of ten rows and steps of four:

    >>> timeline = Timeline(Epochs([(0, 10)]), [Resize(0, 4)], "partial")
    >>> timeline.span(2), timeline.cursor(seed=0, step=4)
    (range(8, 10), Cursor(seed=0, epoch=1, offset=4))
    """

    def __init__(
        self,
        epochs: Epochs,
        sizes: Sequence[Resize],
        epoch_end: EpochEnd,
        end: int = MAX_POSITION,
        skips: Sequence[range] = (),
    ) -> None:
        self.epochs, self.epoch_end, self.end = epochs, epoch_end, end
        self._stretches = list(_stretches(epochs, sizes, epoch_end))
        last = self._stretches[-1]
        if not last.steps_per_period:
            raise UsageError(
                f"an epoch has {last.period} rows, fewer than a global batch of "
                f"{last.batch_size}, so epoch_end='drop' would drop them all. Use a "
                "smaller batch or another epoch_end."
            )
        self._table = np.array(self._stretches).T
        self._first_steps, self._starts = self._table[:2].tolist()
        self._stops = np.minimum([*self._starts[1:], end], end)
        self._skips = [range(self._touching(s.start), self.step_from(s.stop)) for s in skips]

    @functools.cached_property
    def steps(self) -> int:
        """How many steps the run has."""
        steps = self.step_from(self.end)
        short = steps and len(self.span(steps - 1)) < self.batch_size(steps - 1)
        return steps - 1 if short and self.epoch_end == "drop" else steps

    def batch_size(self, step: int) -> int:
        return self._stretch(step).batch_size

    def start(self, step: int) -> int:
        return self._stretch(step).position(step)

    def span(self, step: int) -> range:
        """The positions of a step's rows."""
        [start], [rows] = self.spans(range(step, step + 1))
        return range(start, start + rows)

    def spans(self, steps: range) -> tuple[Ints, Ints]:
        """`span` for many steps at once: where each starts, and how many rows it has."""
        return self.spans_of(np.arange(steps.start, steps.stop))

    def spans_of(self, numbers: Ints) -> tuple[Ints, Ints]:
        """`spans` for steps in any order."""
        stretch = self._table[0].searchsorted(numbers, "right") - 1
        first_step, start, batch_size, period, steps_per_period = self._table[:, stretch]
        periods, within = np.divmod(numbers - first_step, steps_per_period)
        starts = start + periods * period + within * batch_size
        room = np.minimum(period - within * batch_size, self._stops[stretch] - starts)
        return starts, np.minimum(batch_size, room)

    def extent(self, steps: range) -> range:
        """The positions from the first row of some steps to the last."""
        return range(self.start(steps[0]), self.span(steps[-1]).stop)

    def step_from(self, position: int) -> int:
        """The first step that starts at or after a position."""
        return self._stretches[bisect.bisect_right(self._starts, position) - 1].step_from(position)

    def steps_with(self, positions: Ints) -> Ints:
        """The step that has each position, or -1 if that is dropped or past the end."""
        stretch = self._table[1].searchsorted(positions, "right") - 1
        first_step, start, batch_size, period, steps_per_period = self._table[:, stretch]
        periods, offsets = np.divmod(positions - start, period)
        within = offsets // batch_size
        steps = first_step + periods * steps_per_period + within
        had = (within < steps_per_period) & (steps < self.steps) & (positions < self.end)
        return np.where(had, steps, -1)

    def skipped(self, steps: Ints) -> NDArray[np.bool_]:
        found = np.zeros(len(steps), np.bool_)
        for skip in self._skips:
            found |= (skip.start <= steps) & (steps < skip.stop)
        return found

    def epoch_steps(self, epoch: int) -> range:
        """The steps that start in an epoch."""
        rows = self.epochs.span(epoch)
        return range(*(min(self.step_from(edge), self.steps) for edge in (rows.start, rows.stop)))

    def unskipped(self, step: int) -> int:
        """The first step from this one on that is not skipped, or else the run's end."""
        for skip in self._skips:
            if step in skip:
                step = max(min(skip.stop, self.steps), step)
        return step

    def delivered(self, steps: range) -> Iterator[range]:
        """The steps that are not skipped, in runs that each have one batch size."""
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
            else len(self.extent(run))
            for run in self.delivered(steps)
        )

    def dropped(self, run: range) -> tuple[range, int]:
        """Inside a run from `delivered`: where each dropped tail starts, and their length."""
        stretch, extent = self._stretch(run.start), self.extent(run)
        tail = stretch.period % stretch.batch_size if self.epoch_end == "drop" else 0
        period_end = extent.start + stretch.period - (extent.start - stretch.start) % stretch.period
        return range(period_end - tail, extent.stop if tail else 0, stretch.period), tail

    def group(self, step: int, size: int, cuts: Sequence[int]) -> range:
        """The group of up to `size` steps around a step.

        Groups start afresh at each step in `cuts`, and, except under `carry`, at each epoch.
        """
        if self.epoch_end == "carry":
            bounds = range(self.steps)
        else:
            bounds = self.epoch_steps(self.epochs.place(self.start(step))[0])
        start = max([bounds.start, *(cut for cut in cuts if cut <= step)])
        first = step - (step - start) % size
        return range(first, min([first + size, bounds.stop, *(cut for cut in cuts if cut > step)]))

    def cursor(self, seed: int, step: int) -> Cursor:
        return Cursor(seed, *self.epochs.place(self.start(step)))

    def cursors(self, seed: int, steps: range) -> list[Cursor]:
        """Where each of these steps starts, and then where the run goes on."""
        epochs, offsets = self.epochs.places(self.spans(steps)[0])
        following = self.cursor(seed, self.unskipped(steps.stop))
        return [*cursors_of(seed, epochs.tolist(), offsets.tolist()), following]

    def step_at(self, cursor: Cursor) -> int:
        """The step that starts at a cursor. Either end of an epoch names the next step to start."""
        _, epoch, offset = cursor
        rows = self.epochs.span(max(epoch, 0))
        if epoch < 0 or not 0 <= offset <= len(rows):
            raise UsageError(
                f"there is no offset {offset} in epoch {epoch}. Epochs count from 0, "
                f"and that one has {len(rows)} rows."
            )
        position = rows.start + offset
        step = self.step_from(position)
        if step > self.steps:
            raise UsageError(
                f"epoch {epoch}, offset {offset} is past the end of the run, "
                f"which has {self.steps} steps."
            )
        if offset not in (0, len(rows)) and self._touching(position) != step:
            before, after = self.cursor(0, step - 1), self.cursor(0, step)
            raise UsageError(
                f"epoch {epoch}, offset {offset} is inside a step. Use epoch {before.epoch}, "
                f"offset {before.offset}, or epoch {after.epoch}, offset {after.offset}."
            )
        return step

    def _stretch(self, step: int) -> _Stretch:
        return self._stretches[bisect.bisect_right(self._first_steps, step) - 1]

    def _touching(self, position: int) -> int:
        """The first step that has a position, or comes after it."""
        step = self.step_from(position)
        return step - 1 if step and position < self.span(step - 1).stop else step


def _stretches(epochs: Epochs, sizes: Sequence[Resize], epoch_end: EpochEnd) -> Iterator[_Stretch]:
    step, position, batch_size, coming = 0, 0, sizes[0].batch_size, list(sizes[:0:-1])
    while position < MAX_POSITION:
        epoch, offset = epochs.place(position)
        period, stop = len(epochs.span(epoch)) - offset, epochs.next_change(position)
        if epoch_end == "carry":
            period, stop = 2 * MAX_POSITION, MAX_POSITION
        elif offset:
            stop = position + period
        steps = period // batch_size if epoch_end == "drop" else ceil_div(period, batch_size)
        stretch = _Stretch(step, position, batch_size, period, steps)
        if coming:
            at = max(coming[-1].position, position)
            if steps and not coming[-1].cut:
                cuts = (later.position for later in coming if later.cut)
                at = min(stretch.position(stretch.step_from(at)), *cuts, MAX_POSITION)
            if at <= stop:
                stop, batch_size = at, coming.pop().batch_size
        if stop > position:
            yield stretch
        step, position = stretch.step_from(stop), stop
