"""Shards read as one long array of tokens."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.errors import DataError
from tokenreel.store.files import REPAIR
from tokenreel.store.mappings import Ints, Mapping, gather, gather_is_safe, will_need
from tokenreel.store.shard import END
from tokenreel.store.tracked import StoredFile

__all__ = [
    "Ints",
    "Pieces",
    "ShardFiles",
    "TokenArray",
    "by_shard",
    "concatenate",
    "groups",
    "ranges",
    "starts_of",
]


_Held = tuple[StoredFile, Mapping, object]


@dataclass(eq=False, slots=True)
class ShardFiles:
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
    dtype: np.dtype[Any]
    shards: Sequence[ShardFiles]
    token_starts: Ints  # of each shard, then the total
    document_starts: Ints
    mixed: bool = False  # some shards are narrower than `dtype`

    @property
    def remote(self) -> bool:
        return bool(self.shards) and self.shards[0].tokens.remote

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
        """The tokens of many spans, end to end, from files that were unchanged throughout."""
        parts = self._split(starts, lengths)
        if not (self.mixed or self.remote):
            return self._copy(*parts).view(self.dtype)
        edges = starts_of(parts[2])
        tokens = np.empty(edges[-1], self.dtype)
        for number, where in groups(parts[0]):  # one at a time, so that a cache need hold no more
            data = self._copy(*(part[where] for part in parts))
            data, done = data.view(f"<u{self.shards[number].token_size}"), 0
            for at, length in zip(edges[where].tolist(), parts[2][where].tolist(), strict=True):
                tokens[at : at + length] = data[done : done + length]
                done += length
        return tokens

    def announce(self, starts: Ints, lengths: Ints) -> None:
        """Start reading spans from disk, without waiting for them."""
        if len(starts) and not self.remote:
            addresses, sizes, _held = self._locate(*self._split(starts, lengths))
            will_need(addresses, sizes)

    def fetch_ahead(self, starts: Ints, lengths: Ints) -> None:
        """Start fetching remote shards, in the order that these spans need them."""
        shards = [self.shards[n] for n in dict.fromkeys(self._split(starts, lengths)[0].tolist())]
        if shards:
            shards[0].tokens.fetch_ahead(shard.tokens for shard in shards)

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

    def _copy(self, shard: Ints, starts: Ints, lengths: Ints) -> NDArray[Any]:
        for _ in range(3):  # files may have been replaced by good copies
            addresses, sizes, held = self._locate(shard, starts, lengths)
            if not gather_is_safe() and _changed(held):
                continue
            data = gather(addresses, sizes)
            if not _changed(held) and data is not None:
                return data
        folder = os.path.dirname(held[0][0].path)
        raise DataError(f"the disk failed to read a shard in or near {folder}. {REPAIR}")

    def _locate(self, shard: Ints, starts: Ints, lengths: Ints) -> tuple[Ints, Ints, list[_Held]]:
        """Addresses and sizes in memory, which are valid while the mappings are held."""
        numbers = sorted(set(shard.tolist()))
        shards = [self.shards[number] for number in numbers]
        held: list[_Held] = [(s.tokens, *s.tokens.mapping(scattered=True)) for s in shards]
        bases = np.array([mapping.address + file.offset for file, mapping, _ in held], np.int64)
        which = np.searchsorted(numbers, shard)
        width = np.array([s.token_size for s in shards], np.int64)[which]
        return bases[which] + starts * width, lengths * width, held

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
    edges: Ints  # with the spans laid end to end: where each piece starts, then the total
    documents: Ints
    starts: Ints  # in its document


def _changed(held: list[_Held]) -> int:
    """How many files are not as they were mapped. Each is looked at, so one retry serves all."""
    return sum(file.check() != stamp for file, _, stamp in held)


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


def starts_of(lengths: Sequence[int] | Ints) -> Ints:
    """Where each of these lengths starts when laid end to end, then their total."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:], dtype=np.int64)
    return starts


def ranges(firsts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Lay range(first, first + count) end to end: each element's range, and its value."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (firsts - starts_of(counts)[:-1])[owner]


def groups(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, and the indexes that have it."""
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False)


def by_shard(starts: Ints, values: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """Group values by their shard: its number, their indexes, and their offsets in it."""
    for shard, where in groups(starts.searchsorted(values, "right") - 1):
        yield shard, where, values[where] - starts[shard]
