"""Integers that each shard keeps in a file, looked up a block at a time.

A run may have 150,000 shards, and visit each once in a long while. So nothing is loaded for a shard
as a whole, unless all of them together are small enough to keep in memory.
"""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from tokenreel.arrays import NONE, Ints, ceil_div, ranges, starts_of
from tokenreel.memo import Memo
from tokenreel.store.checksums import BLOCK
from tokenreel.store.opener import not_rising
from tokenreel.store.ranges.stored import Ranges, Readable
from tokenreel.store.ranges.verified import read_ranges

WORD = 64  # bits; narrower items have up to 56
_PAGE = BLOCK * 8 // WORD  # items
_MOST_KEPT_ITEMS = 2**21
_MOST_KEPT_SHARDS = 1024
_SEARCHES_AT_ONCE = 2048
_MOST_SIGNPOSTS = 2**17
_PACKED_AT_ONCE = 2**16

_kept: Memo[Ints] = Memo(8 * _MOST_KEPT_ITEMS)


def pack(values: Ints, bits: int) -> bytes:
    """Integers of so many bits each, the lowest bit first.

    >>> pack(np.array([1, 2, 3]), bits=4).hex()
    '2103'
    """
    parts = []
    for first in range(0, len(values), _PACKED_AT_ONCE):
        words = values[first : first + _PACKED_AT_ONCE].astype("<u8").view(np.uint8).reshape(-1, 8)
        digits = np.unpackbits(words, axis=1, count=bits, bitorder="little")
        parts.append(np.packbits(digits, bitorder="little").tobytes())
    return b"".join(parts)


@dataclass(frozen=True, eq=False)
class Column:
    """A list of integers for each shard, as `pack` writes them, numbered end to end."""

    file_of: Callable[[int], Readable]  # by shard
    starts: Ints  # (shards + 1,) the number of each shard's first item
    offsets: Ints  # (shards,) where the list is in the file
    bits: Ints  # (shards,)
    key: Hashable  # of its items, while they are kept in memory

    @property
    def small(self) -> bool:
        return bool(self.starts[-1] <= _MOST_KEPT_ITEMS) and len(self.bits) <= _MOST_KEPT_SHARDS

    def take(self, firsts: Ints, counts: Ints) -> Ints:
        """Runs of items, end to end. Each has at least one, and stays within a shard."""
        if not len(firsts):
            return NONE
        if self.small:
            return _kept.get(self.key, self._read_all, len)[ranges(firsts, counts)[1]]
        return self.read(firsts, counts)

    def of_shard(self, shard: int) -> Ints:
        edges = self.starts[shard : shard + 2]
        return self.take(edges[:1], np.diff(edges))

    def _read_all(self) -> Ints:
        counts = np.diff(self.starts)
        return self.read(self.starts[:-1][counts > 0], counts[counts > 0])

    def read(self, firsts: Ints, counts: Ints) -> Ints:
        shards = self.starts.searchsorted(firsts, "right") - 1
        bits = self.bits[shards]
        starts, lead = np.divmod((firsts - self.starts[shards]) * bits, 8)
        sizes = ceil_div(lead + counts * bits, 8)
        used, owners = np.unique(shards, return_inverse=True)
        files = list(map(self.file_of, used.tolist()))
        data = read_ranges(Ranges(files, owners, self.offsets[shards] + starts, sizes))
        if (bits == WORD).all():
            return data.view("<i8")
        run, item = ranges(np.zeros_like(counts), counts)
        places, shifts = np.divmod((starts_of(sizes)[:-1] * 8 + lead)[run] + item * bits[run], 8)
        padded = np.concatenate([data, np.zeros(8, np.uint8)])
        words: Ints = np.ndarray(len(data), "<i8", padded, strides=(1,))
        items: Ints = (words[places] >> shifts) & ((1 << bits[run]) - 1)
        return items


class Partition:
    """Positions, divided into numbered parts: tokens into documents, say.

    `ends` has where each part stops in its shard, in whole words.
    """

    def __init__(self, ends: Column, bases: Ints) -> None:
        self.ends = ends
        self.bases = bases  # (shards + 1,) each shard's first position
        # Some parts, and where they start: each shard's first, and those at the edges of blocks
        # that searches have read. Once a block is known, a search in it takes one read.
        self._signposts = np.stack([ends.starts, bases])  # (2, signposts)

    def parts_at(self, positions: Ints) -> Ints:
        """The number of the part that holds each position."""
        if self.ends.small and len(positions):
            return self._kept_edges().searchsorted(positions, "right") - 1
        order = np.argsort(positions)  # so that searches in one shard share their reads
        parts = np.empty_like(positions)
        for first in range(0, len(order), _SEARCHES_AT_ONCE):
            some = order[first : first + _SEARCHES_AT_ONCE]
            parts[some] = self._search(positions[some])
        return parts

    def spans(self, firsts: Ints, counts: Ints) -> tuple[Ints, Ints]:
        """Where each part starts and stops, for runs of parts that each stay within a shard."""
        run, parts = ranges(firsts, counts)
        if not len(parts):
            return NONE, NONE
        if self.ends.small:
            edges = self._kept_edges()
            return edges[parts], edges[parts + 1]
        shards = self.ends.starts.searchsorted(firsts, "right") - 1
        earlier = firsts > self.ends.starts[shards]  # a part starts where the one before it ends
        ends = self._read_ends(shards, firsts - earlier, counts + earlier)
        at = np.arange(len(parts)) + np.cumsum(earlier)[run]
        opens_shard = parts == self.ends.starts[shards][run]
        return np.where(opens_shard, self.bases[shards][run], ends[at - 1]), ends[at]

    def _kept_edges(self) -> Ints:
        def read() -> Ints:
            counts = np.diff(self.ends.starts)
            shards = np.flatnonzero(counts)
            return np.append(0, self._read_ends(shards, self.ends.starts[shards], counts[shards]))

        return _kept.get((self.ends.key, "edges"), read, len)

    def _search(self, positions: Ints) -> Ints:
        """Guess by proportion, read that block, and narrow down. Most take one guess or two."""
        shards = self.bases.searchsorted(positions, "right") - 1  # (positions,) like the next five
        first_parts = self.ends.starts[shards]
        signposts = self._signposts
        after = signposts[1].searchsorted(positions, "right")
        # Each position is in one of the parts from `low` up to `high`, which span `start:stop`.
        low, start = signposts[:, after - 1]
        high, stop = signposts[:, after]
        seen = []
        for attempt in itertools.count():
            if not len(left := np.flatnonzero(high - low > 1)):
                break
            wanted = positions[left]  # (left,) like all below, apart from the pages and their ends
            share = (wanted - start[left]) / (stop[left] - start[left])
            if attempt > 2 and attempt % 2:  # lengths are uneven here, and halving always works
                share[:] = 0.5
            inner = high[left] - low[left] - 1
            guess = low[left] + np.minimum(share * inner, inner - 1).astype(np.int64)
            own = guess - (guess - first_parts[left]) % _PAGE
            pages, one, page = np.unique(own, return_index=True, return_inverse=True)
            page_shards = shards[left[one]]
            counts = np.minimum(self.ends.starts[page_shards + 1] - pages, _PAGE)
            ends = self._read_ends(page_shards, pages, counts)

            edges = starts_of(counts)
            seen += [[pages + 1, ends[edges[:-1]]], [pages + counts, ends[edges[1:] - 1]]]
            first, last = edges[page], edges[page + 1]
            at = np.clip(ends.searchsorted(wanted, "right"), first, last)
            passed = own + at - first  # the parts before this one end at or before the position
            raised = (at > first) & (passed > low[left])
            low[left[raised]] = passed[raised]
            start[left[raised]] = ends[at[raised] - 1]
            lowered = (at < last) & (passed + 1 < high[left])
            high[left[lowered]] = passed[lowered] + 1
            stop[left[lowered]] = ends[at[lowered]]
            if (stuck := ~(raised | lowered)).any():
                raise not_rising(self.ends.file_of(int(shards[left[stuck][0]])))
        if attempt > 1 and len(signposts[0]) < _MOST_SIGNPOSTS:
            self._signposts = _merged(signposts, np.concatenate(seen, axis=1))
        parts: Ints = low
        return parts

    def _read_ends(self, shards: Ints, firsts: Ints, counts: Ints) -> Ints:
        """Runs of ends, as positions."""
        ends = self.ends.read(firsts, counts)
        edges = starts_of(counts)
        rising = np.append(True, ends[1:] > ends[:-1])
        rising[edges[:-1]] = ends[edges[:-1]] > 0
        beyond = ends[edges[1:] - 1] - (self.bases[shards + 1] - self.bases[shards])
        closes_shard = firsts + counts == self.ends.starts[shards + 1]
        good = np.logical_and.reduceat(rising, edges[:-1])
        good &= np.where(closes_shard, beyond == 0, beyond < 0)
        if not good.all():
            raise not_rising(self.ends.file_of(int(shards[~good][0])))
        return ends + np.repeat(self.bases[shards], counts)


def _merged(known: Ints, more: Ints) -> Ints:
    """Both are (2, signposts). The result is in order, as `known` is, and has each part once."""
    more = more[:, np.unique(more[0], return_index=True)[1]]
    places = known[0].searchsorted(more[0])
    new = known[0, places] != more[0]
    return np.insert(known, places[new], more[:, new], axis=1)
