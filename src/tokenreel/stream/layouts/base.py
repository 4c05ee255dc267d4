"""What every layout provides, and what those with an index share."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from tokenreel.arrays import Ints, by_shard, starts_of
from tokenreel.store.array import TokenArray
from tokenreel.store.indexes import Deriver, count_rows, ensure_cached, read_table


class Spans(NamedTuple):
    """Rows as spans of tokens: row i is the next `counts[i]` spans, end to end."""

    counts: Ints
    starts: Ints
    lengths: Ints


class Layout(Protocol):
    rows: int

    def cut(self, ids: Ints) -> Spans: ...

    def rows_with(self, document: int) -> Ints:
        """The ids of the rows that have any of a document's tokens."""


class Indexed:
    """A layout whose rows stay within a shard, and are looked up in that shard's index."""

    def __init__(self, array: TokenArray, deriver: Deriver) -> None:
        self._array, self._deriver = array, deriver
        self._row_starts = starts_of(count_rows(array.shards, deriver))
        self.rows = int(self._row_starts[-1])

    def prepare(self) -> int:
        for shard in self._array.shards:
            ensure_cached(shard, self._deriver)
        return len(self._array.shards)

    def _home(self, document: int) -> tuple[int, Ints]:
        """A document's shard, and that shard's table."""
        shard = int(self._array.document_starts.searchsorted(document, "right")) - 1
        return shard, read_table(self._array.shards[shard], self._deriver)

    def _look_up(self, ids: Ints) -> Iterator[tuple[int, Ints, Ints, Ints]]:
        """For each shard: its number, its table, which of `ids` it has, and their rows in it."""
        for shard, where, rows in by_shard(self._row_starts, ids):
            yield shard, read_table(self._array.shards[shard], self._deriver), where, rows
