"""Shards read as one long array of tokens."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints, groups, ranges, scatter, starts_of
from tokenreel.store.columns import WORD, Column, Partition
from tokenreel.store.ranges.stored import Access, Ranges
from tokenreel.store.ranges.verified import announce, read_ranges
from tokenreel.store.shard import DTYPES
from tokenreel.store.table import Prefix, Shards, ShardTable


@dataclass(frozen=True, eq=False)
class TokenArray:
    """Shards end to end, with their tokens and their documents each numbered from zero."""

    dtype: np.dtype[Any]
    shards: Shards
    token_starts: Ints  # (shards + 1,)
    document_starts: Ints  # (shards + 1,)
    mixed: bool = False  # some shards are narrower than `dtype`

    @classmethod
    def of(cls, table: ShardTable, shards: int | None = None) -> "TokenArray":
        """A split, or its first shards."""
        count = len(table) if shards is None else shards
        starts = table.token_starts[: count + 1], table.document_starts[: count + 1]
        return cls(DTYPES[table.dtype], Shards([Prefix(table, count)]), *starts)

    @functools.cached_property
    def distant(self) -> bool:
        """Whether any of it is in a bucket."""
        firsts = (table[0] for table, shards in self.shards.prefixes if shards)
        return any(shard.tokens.access is Access.DISTANT for shard in firsts)

    @functools.cached_property
    def mapped(self) -> bool:
        return bool(self.shards) and self.shards[0].tokens.access is Access.MAPPED

    @property
    def tokens(self) -> int:
        return int(self.token_starts[-1])

    @property
    def documents(self) -> int:
        return int(self.document_starts[-1])

    def read(self, starts: Ints, lengths: Ints) -> NDArray[Any]:
        """The tokens of many spans, end to end."""
        if not len(starts):
            return np.empty(0, self.dtype)
        shards, starts, lengths = self._split(starts, lengths)
        if not self.mixed:
            return read_ranges(self._ranges(shards, starts, lengths)).view(self.dtype)
        edges = starts_of(lengths)
        tokens = np.empty(edges[-1], self.dtype)
        token_sizes = np.array([self.shards[shard].token_size for shard in shards.tolist()])
        for token_size, where in groups(token_sizes):
            data = read_ranges(self._ranges(shards[where], starts[where], lengths[where]))
            scatter(data.view(f"<u{token_size}"), tokens, edges[where], lengths[where])
        return tokens

    def announce(self, starts: Ints, lengths: Ints) -> None:
        """Start to bring spans in from the disk or the bucket, without waiting for them."""
        if len(starts):
            announce(self._ranges(*self._split(starts, lengths)))

    def _split(self, starts: Ints, lengths: Ints) -> tuple[Ints, Ints, Ints]:
        """Spans, cut at the edges of shards: each part's shard, start in that, and length."""
        edges = self.token_starts
        shard = edges.searchsorted(starts, "right") - 1
        stops = starts + lengths
        if (stops > edges[shard + 1]).any():
            span, shard = ranges(shard, edges.searchsorted(stops) - shard)
            starts = np.maximum(starts[span], edges[shard])
            lengths = np.minimum(stops[span], edges[shard + 1]) - starts
        return shard, starts - edges[shard], lengths

    def _ranges(self, shards: Ints, starts: Ints, lengths: Ints) -> Ranges:
        """The bytes of the parts that `_split` gives."""
        numbers = sorted(set(shards.tolist()))
        used = [self.shards[number] for number in numbers]
        owners = np.searchsorted(numbers, shards)
        token_sizes = np.array([shard.token_size for shard in used], np.int64)[owners]
        files = [shard.tokens for shard in used]
        return Ranges(files, owners, starts * token_sizes, lengths * token_sizes)

    def document_at(self, positions: Ints) -> Ints:
        """The number of the document that holds each position."""
        return self._documents.parts_at(positions)

    def documents_near(self, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """For each span, the first and the stop of its shards' documents. That reads no file."""
        firsts = self.token_starts.searchsorted(starts, "right") - 1
        stops = self.token_starts.searchsorted(starts + lengths)
        return self.document_starts[firsts], self.document_starts[stops]

    def document_spans(self, documents: Ints) -> tuple[Ints, Ints]:
        """Where each document starts and stops."""
        return self._documents.spans(documents, np.ones_like(documents))

    def pieces(self, starts: Ints, lengths: Ints) -> "Pieces":
        """Cut spans at the boundaries of documents."""
        shards, starts, lengths = self._split(starts, lengths)
        starts = starts + self.token_starts[shards]
        first, last = np.split(self.document_at(np.concatenate([starts, starts + lengths - 1])), 2)
        span, documents = ranges(first, last - first + 1)
        begins, _ = self._documents.spans(first, last - first + 1)
        inside = np.maximum(begins, starts[span])
        offsets = starts_of(lengths)
        edges = np.append(offsets[span] + inside - starts[span], offsets[-1])
        return Pieces(edges, documents, inside - begins)

    @functools.cached_property
    def _documents(self) -> Partition:
        shards = self.shards
        offsets, bits = (np.broadcast_to(value, len(shards)) for value in (0, WORD))
        ends = Column(
            lambda shard: shards[shard].ends, self.document_starts, offsets, bits, shards.key
        )
        return Partition(ends, self.token_starts)


class Pieces(NamedTuple):
    """The parts of documents that some spans are made of."""

    edges: Ints  # (pieces + 1,) where each starts, with the spans laid end to end
    documents: Ints  # (pieces,)
    starts: Ints  # (pieces,) in its document


def concatenate(arrays: Sequence[TokenArray]) -> TokenArray:
    if len(arrays) == 1:
        return arrays[0]
    dtypes = {array.dtype for array in arrays}
    return TokenArray(
        max(dtypes, key=lambda dtype: dtype.itemsize),
        Shards([prefix for array in arrays for prefix in array.shards.prefixes]),
        starts_of(np.concatenate([np.diff(array.token_starts) for array in arrays])),
        starts_of(np.concatenate([np.diff(array.document_starts) for array in arrays])),
        len(dtypes) > 1,
    )
