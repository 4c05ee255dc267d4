"""How ranks divide a step's rows among them."""

from typing import Annotated, NamedTuple

import msgspec

from tokenreel.arrays import Ints, ranges
from tokenreel.errors import UsageError, require
from tokenreel.stream.plan.ordering import Shape

MAX_STEP_TOKENS = 2**26  # for one rank

WorldSize = Annotated[int, msgspec.Meta(ge=1, lt=2**32)]


class Share(NamedTuple):
    """One rank's part of every step: of n rows, rank r of W takes [n * r // W, n * (r + 1) // W).

    Of a step of eight rows from position 16, and a short one of three after it:

    >>> import numpy as np
    >>> counts, positions = Share(rank=1, world_size=2).of(np.array([16, 24]), np.array([8, 3]))
    >>> counts.tolist(), positions.tolist()
    ([4, 2], [20, 21, 22, 23, 25, 26])
    """

    rank: int = 0
    world_size: int = 1

    def of(self, starts: Ints, sizes: Ints) -> tuple[Ints, Ints]:
        """Its part of each of some steps: how many rows, and where they all are."""
        firsts = sizes * self.rank // self.world_size
        counts = sizes * (self.rank + 1) // self.world_size - firsts
        return counts, ranges(starts + firsts, counts)[1]

    def check(self, batch_size: int, micro_batch_size: int | None = None) -> None:
        """Refuse steps that do not divide into equal batches for every rank."""
        rank, world_size = self
        require(
            0 <= rank < world_size,
            f"rank {rank} of world_size {world_size} does not exist. Ranks count from 0.",
        )
        rows, spare = divmod(batch_size, world_size)
        require(
            not spare,
            f"{world_size} ranks cannot share a global_batch_size of {batch_size} equally. "
            f"Use a multiple of {world_size}, such as {batch_size - spare + world_size}.",
        )
        if micro_batch_size and rows % micro_batch_size:
            raise UsageError(
                f"each rank has {rows} rows a step, which micro_batch_size={micro_batch_size} "
                f"does not divide. Use a divisor of {rows}."
            )

    def check_readable(self, shape: Shape, micro_batch_size: int | None = None) -> None:
        """As `check`, and refuse a part that is too large to read at once."""
        self.check(shape.rows, micro_batch_size)
        tokens = shape.tokens // self.world_size
        require(
            tokens <= MAX_STEP_TOKENS,
            f"one rank's step would have {tokens:,} tokens, and the limit is {MAX_STEP_TOKENS:,}. "
            "Use a smaller global_batch_size or seq_len, or more ranks.",
        )


def rank_of(row: int, rows: int, world_size: int) -> int:
    """The rank that takes one of a step's rows."""
    return ((row + 1) * world_size - 1) // rows
