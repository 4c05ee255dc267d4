"""A split's shards, packed into a few arrays, so that 150,000 need no Python object each."""

import bisect
import copy
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints
from tokenreel.store.entries import encode_entry
from tokenreel.store.manifest import Dtype, Manifest, Shard
from tokenreel.store.opener import Opener, ShardFiles
from tokenreel.store.shard import DTYPES, END, digests_of

_DIGEST_SIZE = 32


class PackedShards(NamedTuple):
    """What the manifest says of a split's shards."""

    entries: memoryview  # each shard's files, end to end
    starts: memoryview  # int64 (shards + 1, 3): where each starts in those, in tokens, in documents
    digests: memoryview  # (shards + 1,) the k-th pins the tokens and boundaries of the first k
    unchecked: int  # how many have no checksums

    @classmethod
    def empty(cls, header: Manifest) -> "PackedShards":
        [first] = digests_of(header, ())
        return cls(memoryview(b""), memoryview(bytes(3 * END.itemsize)), memoryview(first), 0)

    def extended(self, root: Path, header: Manifest, shards: Sequence[Shard]) -> "PackedShards":
        entries = [encode_entry(root, header, shard) for shard in shards]
        sizes = [(len(e), s.tokens, s.documents) for e, s in zip(entries, shards, strict=True)]
        starts = np.frombuffer(self.starts, END)[-3:] + np.cumsum(sizes, axis=0)
        digests = digests_of(header, shards, bytes(self.digests[-_DIGEST_SIZE:]))
        return PackedShards(
            memoryview(b"".join([self.entries, *entries])),
            memoryview(b"".join([self.starts, starts.astype(END).data])),
            memoryview(b"".join([self.digests, *digests[1:]])),
            self.unchecked + sum("checksums" not in shard.files for shard in shards),
        )


class ShardTable:
    """One split of a source. A shard's files are opened when they are asked for."""

    def __init__(self, packed: PackedShards, dtype: Dtype, opener: Opener) -> None:
        self.packed = packed
        self.dtype = dtype
        self._opener = opener
        self._token_size = DTYPES[dtype].itemsize
        starts = np.frombuffer(packed.starts, END).reshape(-1, 3).T.copy()
        self._entry_starts, self.token_starts, self.document_starts = starts  # (shards + 1,)
        # Tables with a line for each of the first shards, which stay true as more are added.
        self.derived: dict[Hashable, Ints] = {}
        self.lineage = object()  # the same for the tables that extend this one
        self.parent: tuple[Prefix, ...] = ()  # in a view: the shards that its picks count through

    def __len__(self) -> int:
        return len(self.token_starts) - 1

    def __getitem__(self, shard: int) -> ShardFiles:
        return self._opener.shard(self.entry(shard), self._token_size)

    def entry(self, shard: int) -> bytes:
        starts = self._entry_starts
        return self.packed.entries[starts[shard] : starts[shard + 1]].tobytes()

    def digest(self, shards: int) -> str:
        """It pins the tokens and boundaries of the first shards. Empty if there are fewer."""
        return self.packed.digests[shards * _DIGEST_SIZE :][:_DIGEST_SIZE].hex()

    def picking_from(self, parent: "tuple[Prefix, ...]") -> "ShardTable":
        table = copy.copy(self)
        table.parent = parent
        return table

    def extended(self, header: Manifest, shards: Sequence[Shard]) -> "ShardTable":
        packed = self.packed.extended(self._opener.root, header, shards)
        table = ShardTable(packed, self.dtype, self._opener)
        table.derived = self.derived
        table.lineage = self.lineage
        return table


Tables = dict[tuple[str, str], ShardTable]  # by source and split


class Prefix(NamedTuple):
    """The first shards of a split."""

    table: ShardTable
    shards: int


class Shards:
    """The shards of several prefixes, numbered end to end."""

    def __init__(self, prefixes: Sequence[Prefix]) -> None:
        self.prefixes = prefixes
        self._starts = list(itertools.accumulate((p.shards for p in prefixes), initial=0))

    @functools.cached_property
    def key(self) -> Hashable:
        """The same for every plan that reads these shards."""
        return frozenset(enumerate((table.lineage, shards) for table, shards in self.prefixes))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, shard: int) -> ShardFiles:
        prefix = bisect.bisect_right(self._starts, shard) - 1
        return self.prefixes[prefix].table[shard - self._starts[prefix]]

    def __iter__(self) -> Iterator[ShardFiles]:
        return map(self.__getitem__, range(len(self)))
