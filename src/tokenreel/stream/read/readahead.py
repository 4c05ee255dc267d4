"""Decides when to announce the tokens that will be read. While data is warm, that is pure cost."""

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.store.array import TokenArray
from tokenreel.store.ranges.inflight import disk_activity
from tokenreel.stream.read.block import RowBlock
from tokenreel.threads import in_background

_PATIENCE = 4096  # spans that hardly need the disk, after which the data counts as warm
_SPANS_A_MISS = 100  # announcing this many costs about as much as waiting for one page
_AHEAD_OF_CACHE = 8  # blocks
_HUNGRY_BYTES = 2**22  # only a fast reader asks for more than this in a block of several steps


class Unread(NamedTuple):
    """A block's outline, and the spans that have its tokens."""

    block: RowBlock
    starts: Ints  # (spans,)
    lengths: Ints  # (spans,)


class ReadAhead:
    """Reads the tokens of one block after another, having announced them all at once.

    A disk is told of one block at a time, which keeps it busy. A bucket's cache is told of several,
    if it is `caching`. Otherwise rows come by range, and a fast reader's blocks overlap.
    """

    def __init__(self, array: TokenArray, wanted: Iterator[Unread], caching: bool) -> None:
        self._array = array
        self._wanted = wanted
        self._caching = caching
        self._coming: deque[Unread] = deque()
        self._cold_for = 1  # the first block is small, and announcing it shows if it is on disk
        self._overlapping = False
        self._early: Future[NDArray[Any]] | None = None  # the tokens of the first that is coming

    def __iter__(self) -> Iterator[tuple[RowBlock, NDArray[Any]]]:
        for done in itertools.count():
            # Finding later rows must not delay the first batch, so the view opens gradually.
            ahead = min(4 * done, _AHEAD_OF_CACHE) if self._caching else int(self._overlapping)
            self._coming += itertools.islice(self._wanted, 1 + ahead - len(self._coming))
            if not self._coming:
                return
            yield self._from_bucket() if self._array.distant else self._from_disk()

    def _from_disk(self) -> tuple[RowBlock, NDArray[Any]]:
        """Files that are not mapped take no hints: their reads are in flight together."""
        before = disk_activity()
        block, starts, lengths = self._coming.popleft()
        if self._cold_for > 0 and self._array.mapped:
            self._array.announce(starts, lengths)
        ids = self._array.read(starts, lengths)
        cold = (disk_activity() - before) * _SPANS_A_MISS > len(starts)
        self._cold_for = _PATIENCE if cold else self._cold_for - len(starts)
        return block, ids

    def _from_bucket(self) -> tuple[RowBlock, NDArray[Any]]:
        if self._caching:  # all again each time, since a cache takes only what it has room for
            spans = [(unread.starts, unread.lengths) for unread in self._coming]
            self._array.announce(*np.concatenate(spans, axis=1))
        block, starts, lengths = self._coming.popleft()
        early, self._early = self._early, None
        if self._overlapping and self._coming:
            self._early = in_background(self._array.read, *self._coming[0][1:])
        ids = early.result() if early else self._array.read(starts, lengths)
        hungry = len(block.steps.rows) > 1 and ids.nbytes > _HUNGRY_BYTES
        self._overlapping = hungry and not self._caching
        return block, ids
