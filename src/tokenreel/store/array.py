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
from tokenreel.store.origins import Origin, Wanted, find_documents, origins_at
from tokenreel.store.shard import END
from tokenreel.store.tracked import TrackedFile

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


@dataclass(eq=False, slots=True)
class ShardFiles:
    tokens: TrackedFile
    ends: TrackedFile  # small, so it is always hashed before its first use
    origins: TrackedFile
    line_offset: int
    token_size: int
    _ends_rise: bool = False

    def read_ends(self) -> Ints:
        ends = self.ends.mapping().view(END)
        if not self._ends_rise:
            last = self.tokens.size // self.token_size
            if ends[0] <= 0 or ends[-1] != last or (ends[1:] <= ends[:-1]).any():
                raise DataError(
                    f"{self.ends.path} is wrong: its document ends do not rise to the shard's "
                    f"length. {REPAIR}"
                )
            self._ends_rise = True
        return ends

    def origins_at(self, documents: Sequence[int]) -> list[Origin]:
        self.origins.check()
        return origins_at(self.origins.path, self.line_offset, documents)

    def find(self, wanted: Wanted) -> Iterator[int]:
        self.origins.check()
        return find_documents(self.origins.path, self.line_offset, wanted)


@dataclass(frozen=True, eq=False)
class TokenArray:
    dtype: np.dtype[Any]
    shards: Sequence[ShardFiles]
    token_starts: Ints  # of each shard, then the total
    document_starts: Ints

    @property
    def tokens(self) -> int:
        return int(self.token_starts[-1])

    @property
    def documents(self) -> int:
        return int(self.document_starts[-1])

    def head(self, shards: int) -> "TokenArray":
        starts = self.token_starts[: shards + 1], self.document_starts[: shards + 1]
        return TokenArray(self.dtype, self.shards[:shards], *starts)

    def read(self, starts: Ints, lengths: Ints) -> NDArray[Any]:
        """The tokens of many spans, end to end, from files that were unchanged throughout."""
        for _ in range(3):  # files may have been replaced by good copies
            addresses, sizes, held = self._locate(starts, lengths)
            if not gather_is_safe() and _changed(held):
                continue
            data = gather(addresses, sizes)
            if not _changed(held) and data is not None:
                return data.view(self.dtype)
        folder = os.path.dirname(held[0][0].path)
        raise DataError(f"the disk failed to read a shard in or near {folder}. {REPAIR}")

    def announce(self, starts: Ints, lengths: Ints) -> None:
        """Start reading spans from disk, without waiting for them."""
        if len(starts):
            addresses, sizes, _held = self._locate(starts, lengths)
            will_need(addresses, sizes)

    def _locate(
        self, starts: Ints, lengths: Ints
    ) -> tuple[Ints, Ints, list[tuple[TrackedFile, Mapping, object]]]:
        """Spans as addresses and sizes in memory, which are valid while the mappings are held."""
        edges = self.token_starts
        shard = edges.searchsorted(starts, "right") - 1
        stops = starts + lengths
        if (stops > edges[shard + 1]).any():
            span, shard = ranges(shard, edges.searchsorted(stops) - shard)
            starts = np.maximum(starts[span], edges[shard])
            stops = np.minimum(stops[span], edges[shard + 1])
        numbers = sorted(set(shard.tolist()))
        files = (self.shards[number].tokens for number in numbers)
        held: list[tuple[TrackedFile, Mapping, object]] = [(f, *f.scattered()) for f in files]
        bases = np.array([mapping.address for _, mapping, _ in held], np.int64)
        width = self.dtype.itemsize
        addresses = bases[np.searchsorted(numbers, shard)] + (starts - edges[shard]) * width
        return addresses, (stops - starts) * width, held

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


def _changed(held: list[tuple[TrackedFile, Mapping, object]]) -> int:
    """How many files are not as they were mapped. Each is looked at, so one retry serves all."""
    return sum(file.check() != stamp for file, _, stamp in held)


def concatenate(arrays: Sequence[TokenArray]) -> TokenArray:
    if len(arrays) == 1:
        return arrays[0]
    shards: list[ShardFiles] = []
    for array in arrays:
        shards += array.shards
    return TokenArray(
        arrays[0].dtype,
        shards,
        starts_of(np.concatenate([np.diff(array.token_starts) for array in arrays])),
        starts_of(np.concatenate([np.diff(array.document_starts) for array in arrays])),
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
