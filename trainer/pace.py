"""How one rank's part of a step is divided into micro-batches."""

from typing import NamedTuple

from tokenreel.arrays import ceil_div
from tokenreel.stream.plan.ordering import Ordering, Shape
from tokenreel.stream.select.share import Share
from tokenreel.stream.settings import Settings, batch_sizes


class Pace(NamedTuple):
    """A rank's share of each step, and the size of batch that it asked for, if any.

    >>> pace = Pace(Share(rank=0, world_size=4), micro_batch_size=2)
    >>> pace.batch_rows(32), pace.micro_batches(32)
    (2, 4)
    """

    share: Share
    micro_batch_size: int | None

    def batch_rows(self, global_batch_size: int) -> int:
        rows = self._step_rows(global_batch_size)
        return min(self.micro_batch_size or rows, rows)

    def micro_batches(self, global_batch_size: int) -> int:
        return ceil_div(self._step_rows(global_batch_size), self.batch_rows(global_batch_size))

    def check(self, ordering: Ordering, step: int, max_steps: int | None) -> None:
        """Refuse a run whose steps from this one on could not be read at this pace."""
        for shape in sorted(ordering.shapes(step, max_steps)):
            self.check_shape(shape, ordering.plan.settings)

    def check_shape(self, shape: Shape, settings: Settings) -> None:
        """Longer rows come in smaller steps, so there a rank's share may be less than a batch."""
        rows = self.batch_rows(shape.rows) if settings.max_seq_len else self.micro_batch_size
        self.share.check_readable(shape, rows)

    def _step_rows(self, global_batch_size: int) -> int:
        return ceil_div(global_batch_size, self.share.world_size)


def last_shape(settings: Settings) -> Shape:
    lengths = [settings.seq_len, *filter(None, (change.seq_len for change in settings.schedule))]
    return Shape(batch_sizes(settings)[-1], lengths[-1] + settings.shift)
