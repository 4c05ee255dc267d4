"""Shards read as one long array of tokens."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import (
    NO_STRETCHES,
    Bools,
    Ints,
    bounded_parts,
    by_shard,
    clipped,
    groups,
    ranges,
    scatter,
    starts_of,
)
from tokenreel.store.columns import WORD, Column, Partition
from tokenreel.store.masks import read_untrained
from tokenreel.store.origins import Origin
from tokenreel.store.picks import Picks
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.ranges.stored import Access, Ranges
from tokenreel.store.ranges.verified import announce, read_ranges
from tokenreel.store.shard import DTYPES
from tokenreel.store.table import Prefix, Shards, ShardTable

_TOKENS_AT_ONCE = 2**21
_MASKED_AT_ONCE = 2**27


@dataclass(frozen=True, eq=False)
class TokenArray:
    """Shards end to end, with their tokens and their documents each numbered from zero.

    Those of a view read like any others, though their tokens are in its parent.
    """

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

    @property
    def stored(self) -> "TokenArray":
        """The array whose shards hold the tokens: this one, unless any of it is a view."""
        return self._parents if self._picks else self

    @functools.cached_property
    def distant(self) -> bool:
        """Whether any of it is in a bucket."""
        firsts = (table[0] for table, shards in self.shards.prefixes if shards)
        return any(shard.content.access is Access.DISTANT for shard in firsts)

    @functools.cached_property
    def mapped(self) -> bool:
        shards = self.stored.shards
        return bool(shards) and shards[0].content.access is Access.MAPPED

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
        if self._picks:
            return self.stored.read(*self.stored_spans(starts, lengths))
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

    def untrained(self, starts: Ints, lengths: Ints) -> Ints:
        """What loss masks leave out of many spans: (stretches, 2), with the spans end to end.

        No stretch leaves its span.
        """
        found = [NO_STRETCHES]
        edges = starts_of(lengths)
        for part in bounded_parts(lengths, _MASKED_AT_ONCE) if len(starts) else ():
            stored = self.stored_spans(starts[part], lengths[part])
            found.append(edges[part.start] + self.stored._untrained(*stored))
        return clipped(np.concatenate(found), edges[:-1], edges[1:])[1]

    def _untrained(self, starts: Ints, lengths: Ints) -> Ints:
        shards, starts, lengths = self._split(starts, lengths)
        masks = {n: mask for n in np.unique(shards).tolist() if (mask := self.shards[n].mask)}
        if not masks:
            return NO_STRETCHES
        masked = np.flatnonzero(np.isin(shards, list(masks)))
        owners = np.searchsorted(list(masks), shards[masked])
        files = list(masks.values())
        spans, stretches = read_untrained(files, owners, starts[masked], lengths[masked])
        found: Ints = stretches + starts_of(lengths)[masked[spans], None]
        return found

    def trained(self, starts: Ints, lengths: Ints) -> Bools:
        """Whether each token of many spans is trained, end to end."""
        edges = np.concatenate([[0], self.untrained(starts, lengths).ravel(), [lengths.sum()]])
        return np.repeat(np.arange(len(edges) - 1) % 2 == 0, np.diff(edges))

    def has_mask(self, positions: Ints) -> Bools:
        """Whether the document at each position has a loss mask."""
        stored = self.stored
        if self._picks and len(positions):
            positions = self.stored_starts(self.document_at(positions))
        holders = stored.token_starts.searchsorted(positions, "right") - 1
        shards, which = np.unique(holders, return_inverse=True)
        return np.array([bool(stored.shards[n].mask) for n in shards.tolist()], np.bool_)[which]

    def announce(self, starts: Ints, lengths: Ints) -> None:
        """Start to bring spans in from the disk or the bucket, without waiting for them."""
        if len(starts):
            stored = self.stored
            announce(stored._ranges(*stored._split(*self.stored_spans(starts, lengths))))

    def stored_spans(self, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """The same tokens, as the starts and lengths of spans of `stored`."""
        if not (picks := self._picks) or not len(starts):
            return starts, lengths
        shards, starts, lengths = self._split(starts, lengths)
        viewed = picks.of_view[shards]
        if not viewed.any():
            return picks.bases[shards] + starts, lengths
        pieces = self._pieces(shards[viewed], starts[viewed], lengths[viewed])
        sizes = np.diff(pieces.edges)
        places = self._picked(pieces.documents, pieces.starts + sizes) + pieces.starts
        if not viewed.all():  # each of the others goes back in before the next piece
            before = pieces.edges.searchsorted(starts_of(lengths * viewed)[:-1][~viewed])
            places = np.insert(places, before, (picks.bases[shards] + starts)[~viewed])
            sizes = np.insert(sizes, before, lengths[~viewed])
        apart = np.flatnonzero(np.append(True, places[1:] != (places + sizes)[:-1]))
        return places[apart], np.add.reduceat(sizes, apart)

    def stored_starts(self, documents: Ints) -> Ints:
        """Where each document starts in `stored`."""
        starts, stops = self.document_spans(documents)
        if not (picks := self._picks):
            return starts
        shards = self.document_starts.searchsorted(documents, "right") - 1
        viewed = picks.of_view[shards]
        places: Ints = picks.bases[shards] + starts - self.token_starts[shards]
        places[viewed] = self._picked(documents[viewed], (stops - starts)[viewed])
        return places

    def _picked(self, documents: Ints, reach: Ints) -> Ints:
        assert self._picks
        shards = self.document_starts.searchsorted(documents, "right") - 1
        return self._picks.starts(shards, documents - self.document_starts[shards], reach)

    @functools.cached_property
    def _picks(self) -> Picks | None:
        has_view = any(prefix.table.parent for prefix in self.shards.prefixes)
        return Picks(self.shards, self.document_starts) if has_view else None

    @functools.cached_property
    def _parents(self) -> "TokenArray":
        assert self._picks
        return concatenate([TokenArray.of(*prefix) for prefix in self._picks.stored])

    def documents_in_turn(self, shard: int) -> Iterator[tuple[NDArray[Any], Ints]]:
        """A shard's documents, many at a time: their tokens, and their edges in those."""
        edges = np.append(0, self.shards[shard].read_ends())
        for part in bounded_parts(np.diff(edges), _TOKENS_AT_ONCE):
            own = edges[part.start : part.stop + 1]
            yield self.read(self.token_starts[shard] + own[:1], own[-1:] - own[0]), own - own[0]

    def origins(self, documents: Ints) -> list[Origin]:
        stored = self.stored
        if self._picks:
            documents = stored.document_at(self.stored_starts(documents))
        order = np.argsort(documents)
        found: dict[int, Origin] = {}

        def read(place: tuple[int, Ints, Ints]) -> None:
            shard, where, numbers = place
            origins = stored.shards[shard].origins().at(numbers.tolist())
            found.update(zip(order[where].tolist(), origins, strict=True))

        in_flight(read, list(by_shard(stored.document_starts, documents[order])))
        return [found[index] for index in range(len(documents))]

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
        files = [shard.content for shard in used]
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
        return self._pieces(*self._split(starts, lengths))

    def _pieces(self, shards: Ints, starts: Ints, lengths: Ints) -> "Pieces":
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
