"""Memory to check blocks in. It is used again, since faulting it in takes longer than a read."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.store.checksums import blocks_of

_LARGEST_KEPT = 2**24


class Scratch(NamedTuple):
    """Some bytes, and a view of each block from their start on."""

    data: NDArray[np.uint8]
    blocks: list[memoryview]


_spare: deque[Scratch] = deque(maxlen=2)


@contextlib.contextmanager
def scratch(size: int) -> Iterator[Scratch]:
    own = None
    with contextlib.suppress(IndexError):
        own = _spare.pop()
    if not own or len(own.data) < size:
        data = np.empty(size + size // 8, np.uint8)
        own = Scratch(data, blocks_of(data))
    yield Scratch(own.data[:size], own.blocks)
    if size <= _LARGEST_KEPT:  # not after an error, when a read may still be under way
        _spare.append(own)
