"""How one rank's part of a step is divided into micro-batches."""

from typing import NamedTuple

from tokenreel.arrays import ceil_div
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.select.share import Share


class Pace(NamedTuple):
    """A rank's share of each step, and the size of batch that it asked for, if any.

    >>> pace = Pace(Share(rank=0, world_size=4), micro_batch_size=2)
    >>> pace.batch_rows(32), pace.micro_batches(32)
    (2, 4)
    """

    share: Share
    micro_batch_size: int | None

    def batch_rows(self, global_batch_size: int) -> int:
        return self.micro_batch_size or self._step_rows(global_batch_size)

    def micro_batches(self, global_batch_size: int) -> int:
        return ceil_div(self._step_rows(global_batch_size), self.batch_rows(global_batch_size))

    def check(self, ordering: Ordering, step: int, max_steps: int | None) -> None:
        """Refuse a run whose steps from this one on could not be read at this pace."""
        for size in sorted(ordering.batch_sizes(step, max_steps)):
            self.share.check_readable(ordering.plan.settings, size, self.micro_batch_size)

    def _step_rows(self, global_batch_size: int) -> int:
        return ceil_div(global_batch_size, self.share.world_size)
