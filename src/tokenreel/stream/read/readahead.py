"""Decides when to announce the tokens that will be read. While data is warm, that is pure cost."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.store.array import TokenArray
from tokenreel.store.ranges.inflight import disk_activity
from tokenreel.stream.read.block import RowBlock

_PATIENCE = 64  # blocks that need no disk, after which the data counts as warm
_AHEAD_IN_BUCKET = 8  # blocks


class Unread(NamedTuple):
    """A block's outline, and the spans that have its tokens."""

    block: RowBlock
    starts: Ints  # (spans,)
    lengths: Ints  # (spans,)


class ReadAhead:
    """Reads the tokens of one block after another, having announced them all at once.

    A disk is told of one block at a time, which keeps it busy. A cache of a bucket is told of
    several, if it is `caching`. Otherwise rows are asked for by range, and that takes no warning.
    """

    def __init__(self, array: TokenArray, wanted: Iterator[Unread], caching: bool) -> None:
        self._caching = caching
        self._array = array
        self._wanted = wanted
        self._coming: deque[Unread] = deque()
        self._cold_for = 1  # the first block is small, and announcing it shows if it is on disk

    def __iter__(self) -> Iterator[tuple[RowBlock, NDArray[Any]]]:
        ahead = _AHEAD_IN_BUCKET if self._caching else 0
        for done in itertools.count():
            # Finding later rows must not delay the first batch, so the view opens gradually.
            missing = 1 + min(4 * done, ahead) - len(self._coming)
            self._coming += itertools.islice(self._wanted, missing)
            if not self._coming:
                return
            yield self._read_next()

    @property
    def _hinting(self) -> bool:
        """Files that are not mapped take no hints: their reads are in flight together."""
        return self._cold_for > 0 and self._array.mapped and not self._array.distant

    def _read_next(self) -> tuple[RowBlock, NDArray[Any]]:
        before = disk_activity()
        # A bucket's are announced again each time, since a cache takes only what it has room for.
        if self._caching or self._hinting:
            spans = [(unread.starts, unread.lengths) for unread in self._coming]
            self._array.announce(*np.concatenate(spans, axis=1))
        block, starts, lengths = self._coming.popleft()
        ids = self._array.read(starts, lengths)
        self._cold_for = _PATIENCE if disk_activity() != before else self._cold_for - 1
        return block, ids
