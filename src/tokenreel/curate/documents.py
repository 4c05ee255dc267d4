"""All of a dataset's documents in one numbering: by source, then split, then number."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints, starts_of
from tokenreel.errors import NotFoundError
from tokenreel.store.array import TokenArray, concatenate
from tokenreel.store.manifest import SPLITS, Build, Extent, Split
from tokenreel.store.snapshot import Snapshot
from tokenreel.store.table import Prefix


class Part(NamedTuple):
    """One split of one source."""

    source: str
    split: Split
    prefix: Prefix


class ShardDocuments(NamedTuple):
    """The documents of one shard."""

    part: int
    rows: Ints  # (documents,) among all the dataset's
    numbers: Ints  # (documents,) in their part
    lengths: Ints  # (documents,)
    starts: Ints  # (documents,) where each is stored: in these parts, or in a view's parent


class Documents:
    """Some parts of a dataset, end to end."""

    def __init__(self, snapshot: Snapshot, parts: Sequence[Part]) -> None:
        if not parts:
            raise NotFoundError(f"{snapshot.root.name!r} has no documents yet. Wait for its build.")
        self.snapshot = snapshot
        self.parts = parts
        self.arrays = [TokenArray.of(*part.prefix) for part in parts]
        self.array = concatenate(self.arrays)
        self.row_starts = starts_of([array.documents for array in self.arrays])  # (parts + 1,)

    @classmethod
    def of(cls, snapshot: Snapshot, build: Build | None = None) -> "Documents":
        """All that it holds, or all that it held when a build finished."""
        parts = []
        for source in sorted(build.ends if build else snapshot.header.sources):
            for split in SPLITS:
                table = snapshot.split(source, split)
                shards = len(table)
                if build:
                    shards = build.ends[source].get(split, Extent(0, 0)).shards
                if shards:
                    parts.append(Part(source, split, Prefix(table, shards)))
        return cls(snapshot, parts)

    @property
    def stored(self) -> "Documents":
        """The documents that have the tokens, origins and fields: these, or a view's parent's."""
        snapshot = self.snapshot
        if not (snapshot.parent and snapshot.header.parent):
            return self
        pinned = zip(snapshot.header.parent.splits, self.parts[0].prefix.table.parent, strict=True)
        return Documents(snapshot.parent, [Part(p.source, p.split, prefix) for p, prefix in pinned])

    def of_shard(self, shard: int) -> ShardDocuments:
        files = self.array.shards[shard]
        edges = np.append(0, files.read_ends())
        rows = np.arange(*self.array.document_starts[shard : shard + 2])
        part = int(self.row_starts.searchsorted(rows[0], "right")) - 1
        own_starts = self.array.token_starts[shard] + edges[:-1]
        starts = files.read_picks() if self.snapshot.parent else own_starts
        return ShardDocuments(part, rows, rows - self.row_starts[part], np.diff(edges), starts)
