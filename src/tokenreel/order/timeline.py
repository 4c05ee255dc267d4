"""Converts between positions in the global order, cursors and steps."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from tokenreel.errors import UsageError
from tokenreel.order.keys import Ints
from tokenreel.order.mixture import MAX_POSITION

EpochEnd = Literal["partial", "drop", "carry"]
Steps = TypeVar("Steps", int, Ints)


class Cursor(NamedTuple):
    """A place in a run. `offset` counts rows of the global order, never batches or ranks."""

    seed: int
    epoch: int
    offset: int


@dataclass(frozen=True)
class Timeline:
    """A position is `epoch * epoch_rows + offset`. The run has rows at positions below `end`."""

    epoch_rows: int
    batch_size: int
    epoch_end: EpochEnd
    end: int = MAX_POSITION

    @functools.cached_property
    def steps(self) -> int:
        """How many steps the run has."""
        steps = self.step_from(self.end)
        if self.epoch_end == "drop" and steps and len(self.span(steps - 1)) < self.batch_size:
            return steps - 1
        return steps

    @property
    def drops_all(self) -> bool:
        return self.epoch_end == "drop" and self.epoch_rows < self.batch_size

    def start(self, step: Steps) -> Steps:
        if self.epoch_end == "carry":
            return step * self.batch_size
        epoch, within = divmod(step, self._steps_per_epoch)
        return epoch * self.epoch_rows + within * self.batch_size

    def span(self, step: int) -> range:
        """The positions of a step's rows."""
        [start], [rows] = self.spans(range(step, step + 1))
        return range(start, start + rows)

    def spans(self, steps: range) -> tuple[Ints, Ints]:
        """`span` for many steps at once: where each starts, and how many rows it has."""
        starts = self.start(np.arange(steps.start, steps.stop))
        stops = np.minimum(starts + self.batch_size, self.end)
        if self.epoch_end != "carry":
            stops = np.minimum(stops, (starts // self.epoch_rows + 1) * self.epoch_rows)
        return starts, stops - starts

    def step_from(self, position: int) -> int:
        """The first step that starts at or after a position."""
        if self.epoch_end == "carry":
            return -(-position // self.batch_size)
        epoch, offset = divmod(position, self.epoch_rows)
        per_epoch = self._steps_per_epoch
        return epoch * per_epoch + min(-(-offset // self.batch_size), per_epoch)

    def epoch_steps(self, epoch: int) -> range:
        """The steps that start in an epoch."""
        first, following = (self.step_from(e * self.epoch_rows) for e in (epoch, epoch + 1))
        return range(min(first, self.steps), min(following, self.steps))

    def rows(self, steps: range) -> int:
        """How many rows consecutive steps deliver."""
        if not steps:
            return 0
        if self.epoch_end == "drop":
            return len(steps) * self.batch_size
        return self.span(steps[-1]).stop - self.start(steps[0])

    def group(self, step: int, size: int, cuts: Sequence[int]) -> range:
        """The group of up to `size` steps around a step.

        Groups start afresh at each step in `cuts`, and, except under `carry`, at each epoch.
        """
        if self.epoch_end == "carry":
            bounds = range(self.steps)
        else:
            bounds = self.epoch_steps(step // self._steps_per_epoch)
        start = max([bounds.start, *(cut for cut in cuts if cut <= step)])
        first = step - (step - start) % size
        return range(first, min([first + size, bounds.stop, *(cut for cut in cuts if cut > step)]))

    def cursor(self, seed: int, step: int) -> Cursor:
        return Cursor(seed, *divmod(self.start(step), self.epoch_rows))

    def cursors(self, seed: int, steps: range) -> list[Cursor]:
        epochs, offsets = np.divmod(self.spans(steps)[0], self.epoch_rows)
        return [
            Cursor(seed, *place) for place in zip(epochs.tolist(), offsets.tolist(), strict=True)
        ]

    def step_at(self, cursor: Cursor) -> int:
        """The step that starts at a cursor. Either end of an epoch names the next step to start."""
        _, epoch, offset = cursor
        if epoch < 0 or not 0 <= offset <= self.epoch_rows:
            raise UsageError(
                f"there is no offset {offset} in epoch {epoch}. Epochs count from 0, "
                f"and each has {self.epoch_rows} rows."
            )
        position = epoch * self.epoch_rows + offset
        step = self.step_from(position)
        if step > self.steps:
            raise UsageError(
                f"epoch {epoch}, offset {offset} is past the end of the run, "
                f"which has {self.steps} steps."
            )
        at_edge = offset in (0, self.epoch_rows)
        if self.start(step) != position and not at_edge:
            if position >= self.span(step - 1).stop:  # in a dropped tail
                return step
            before, after = self.cursor(0, step - 1), self.cursor(0, step)
            raise UsageError(
                f"epoch {epoch}, offset {offset} is inside a step. Use epoch {before.epoch}, "
                f"offset {before.offset}, or epoch {after.epoch}, offset {after.offset}."
            )
        return step

    @functools.cached_property
    def _steps_per_epoch(self) -> int:
        whole, tail = divmod(self.epoch_rows, self.batch_size)
        return whole + (tail > 0 and self.epoch_end == "partial")
