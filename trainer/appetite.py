"""How far to read ahead: by what the training loop has lately consumed."""

import time
from collections import deque

from tokenreel.stream.read.stream import MOST_BLOCK_STEPS, Portion

_SECONDS = 10  # of consumption are kept in hand, since a frozen server is left after 7
_LEAST_STEPS = 2
_MOST_BYTES = 2**25
# A block has a large fixed cost, at both ends.
_LEAST_BLOCK_BYTES = 192 * 1024
_MOST_BLOCK_BYTES = 2**23
_STAGGER = 6  # sizes of the least block
# Each of these is a part of what was lately taken, or a count of the largest blocks in that.
_BLOCK_PART = 2
_WIDENED_PART = 16
_HUNGRY_BLOCKS = 32


class Appetite:
    """For one stream. `prefetch_steps`, if given, is how many steps to hold whatever the pace.

    After one step of 32 KiB, it asks for six at a time, whenever fewer than two are left:

    >>> appetite = Appetite(rank=0, prefetch_steps=None)
    >>> appetite.saw(steps=1, size=32 * 1024)
    >>> appetite.took(1)
    >>> appetite.portion().steps, appetite.has_room(held=1), appetite.has_room(held=2)
    (6, True, False)
    """

    def __init__(self, rank: int, prefetch_steps: int | None) -> None:
        # It differs by rank, or thousands in lockstep would all ask at the same step.
        self._least_block_bytes = (
            _LEAST_BLOCK_BYTES + _LEAST_BLOCK_BYTES * (rank % _STAGGER) // _STAGGER
        )
        self._fixed = prefetch_steps
        self._step_bytes = _LEAST_BLOCK_BYTES
        self._takes: deque[tuple[float, int]] = deque()  # each a time, and a number of steps
        self._recent = 0  # their steps

    def saw(self, steps: int, size: int) -> None:
        """A block has come, of this many bytes."""
        self._step_bytes = max(size // steps, 1)

    def took(self, steps: int) -> None:
        now = time.monotonic()
        self._takes.append((now, steps))
        self._recent += steps
        while self._takes[0][0] < now - _SECONDS:
            self._recent -= self._takes.popleft()[1]

    def has_room(self, held: int) -> bool:
        """Whether to ask for another block, with this many steps in hand."""
        if self._fixed:
            return held + self.portion().steps <= self._fixed
        return held < max(min(self._recent, self._steps_in(_MOST_BYTES)), _LEAST_STEPS)

    def portion(self) -> Portion:
        """What to ask for."""
        if self._fixed:
            return Portion(_MOST_BLOCK_BYTES, min(max(self._fixed // 4, 1), MOST_BLOCK_STEPS))
        most = min(self._steps_in(_MOST_BLOCK_BYTES), MOST_BLOCK_STEPS)
        steps = min(max(self._recent // _BLOCK_PART, self._steps_in(self._least_block_bytes)), most)
        # Then one block is read while the last is on its way, unless that would wait unread.
        hungry = self._recent > _HUNGRY_BLOCKS * most and self._step_bytes <= _MOST_BLOCK_BYTES
        return Portion(_MOST_BLOCK_BYTES, steps, under_way=2 if hungry else 1)

    def steps_to_make(self) -> int:
        """The most to widen at once."""
        return max(self._recent // _WIDENED_PART, 1)

    def _steps_in(self, size: int) -> int:
        return max(size // self._step_bytes, 1)
