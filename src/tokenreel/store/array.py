"""Shards read as one long array of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints, by_shard, groups, ranges, scatter, starts_of
from tokenreel.errors import DataError
from tokenreel.store.files import REPAIR
from tokenreel.store.shard import END
from tokenreel.store.stored import RangeReader, Ranges, StoredFile


@dataclass(eq=False, slots=True)
class ShardFiles:
    """The files of one shard."""

    tokens: StoredFile
    ends: StoredFile  # small, so it is always hashed before its first use
    origins: StoredFile
    line_offset: int
    token_size: int
    _ends_rise: bool = False

    def read_ends(self) -> Ints:
        ends = self.ends.view(END)
        if not self._ends_rise:
            last = self.tokens.size // self.token_size
            if ends[0] <= 0 or ends[-1] != last or (ends[1:] <= ends[:-1]).any():
                raise DataError(
                    f"{self.ends.path} is wrong: its document ends do not rise to the shard's "
                    f"length. {REPAIR}"
                )
            self._ends_rise = True
        return ends


@dataclass(frozen=True, eq=False)
class TokenArray:
    """Shards end to end, with their tokens and their documents each numbered from zero."""

    dtype: np.dtype[Any]
    shards: Sequence[ShardFiles]
    token_starts: Ints  # (shards + 1,)
    document_starts: Ints  # (shards + 1,)
    mixed: bool = False  # some shards are narrower than `dtype`

    @property
    def reader(self) -> RangeReader:
        return self.shards[0].tokens.reader

    @property
    def distant(self) -> bool:
        """Whether spans must be announced long before they are read."""
        return bool(self.shards) and self.reader.distant

    @property
    def tokens(self) -> int:
        return int(self.token_starts[-1])

    @property
    def documents(self) -> int:
        return int(self.document_starts[-1])

    def head(self, shards: int) -> "TokenArray":
        starts = self.token_starts[: shards + 1], self.document_starts[: shards + 1]
        return TokenArray(self.dtype, self.shards[:shards], *starts, self.mixed)

    def read(self, starts: Ints, lengths: Ints) -> NDArray[Any]:
        """The tokens of many spans, end to end."""
        if not len(starts):
            return np.empty(0, self.dtype)
        shards, starts, lengths = self._split(starts, lengths)
        if not self.mixed:
            return self.reader.read(self._ranges(shards, starts, lengths)).view(self.dtype)
        edges = starts_of(lengths)
        tokens = np.empty(edges[-1], self.dtype)
        token_sizes = np.array([self.shards[shard].token_size for shard in shards.tolist()])
        for token_size, where in groups(token_sizes):
            data = self.reader.read(self._ranges(shards[where], starts[where], lengths[where]))
            scatter(data.view(f"<u{token_size}"), tokens, edges[where], lengths[where])
        return tokens

    def announce(self, starts: Ints, lengths: Ints) -> None:
        """Start to bring spans in from the disk or the bucket, without waiting for them."""
        if len(starts):
            self.reader.announce(self._ranges(*self._split(starts, lengths)))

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
        documents = np.empty_like(positions)
        for shard, where, local in by_shard(self.token_starts, positions):
            inside = self.shards[shard].read_ends().searchsorted(local, "right")
            documents[where] = self.document_starts[shard] + inside
        return documents

    def document_spans(self, documents: Ints) -> tuple[Ints, Ints]:
        """Where each document starts and stops."""
        starts, stops = np.empty_like(documents), np.empty_like(documents)
        for shard, where, local in by_shard(self.document_starts, documents):
            ends, base = self.shards[shard].read_ends(), self.token_starts[shard]
            starts[where] = base + np.where(local > 0, ends[local - 1], 0)
            stops[where] = base + ends[local]
        return starts, stops

    def pieces(self, starts: Ints, lengths: Ints) -> "Pieces":
        """Cut spans at the boundaries of documents."""
        first, last = np.split(self.document_at(np.concatenate([starts, starts + lengths - 1])), 2)
        span, documents = ranges(first, last - first + 1)
        begins = self.document_spans(documents)[0]
        inside = np.maximum(begins, starts[span])
        offsets = starts_of(lengths)
        edges = np.append(offsets[span] + inside - starts[span], offsets[-1])
        return Pieces(edges, documents, inside - begins)


class Pieces(NamedTuple):
    """The parts of documents that some spans are made of."""

    edges: Ints  # (pieces + 1,) where each starts, with the spans laid end to end
    documents: Ints  # (pieces,)
    starts: Ints  # (pieces,) in its document


def concatenate(arrays: Sequence[TokenArray]) -> TokenArray:
    if len(arrays) == 1:
        return arrays[0]
    shards: list[ShardFiles] = []
    for array in arrays:
        shards += array.shards
    dtypes = {array.dtype for array in arrays}
    return TokenArray(
        max(dtypes, key=lambda dtype: dtype.itemsize),
        shards,
        starts_of(np.concatenate([np.diff(array.token_starts) for array in arrays])),
        starts_of(np.concatenate([np.diff(array.document_starts) for array in arrays])),
        len(dtypes) > 1,
    )
