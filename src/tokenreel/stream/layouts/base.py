"""What every layout answers, and what those with an index share."""

import abc
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np

from tokenreel.arrays import Ints, by_shard, starts_of
from tokenreel.errors import require
from tokenreel.store.array import TokenArray
from tokenreel.store.indexes import Deriver, Index, count_rows, ensure_cached, read_table
from tokenreel.stream.settings import Settings


class Spans(NamedTuple):
    """Rows as spans of tokens: row i is the next `counts[i]` spans, end to end."""

    counts: Ints  # (rows,)
    starts: Ints  # (spans,)
    lengths: Ints  # (spans,)

    @classmethod
    def from_table(cls, table: Ints, rows: int) -> "Spans":
        """From each span's row, start and length, as (3, spans), with the rows in any order."""
        owners, starts, lengths = table[:, np.argsort(table[0], kind="stable")]
        return cls(np.bincount(owners, minlength=rows), starts, lengths)

    @property
    def row_lengths(self) -> Ints:
        return np.diff(starts_of(self.lengths)[starts_of(self.counts)])


class Layout(abc.ABC):
    """One source's rows. The class says what holds for the rows of any source."""

    full_rows: ClassVar[bool] = False  # each has `Settings.width` tokens, and so no padding
    single_documents: ClassVar[bool] = False  # each is one document, or a window of one
    needs_boundaries: ClassVar[bool] = False  # they depend on where documents end

    rows: int
    remainder_tokens = 0  # at the source's end, too few for a row

    def __init__(self, array: TokenArray, settings: Settings) -> None:
        self._array = array
        self._settings = settings

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Refuse settings that do not suit this layout."""
        require(
            cls.full_rows or settings.width >= 2,
            "a row of one token predicts nothing. Use a seq_len of 2 or more, or shift=True.",
        )
        require(
            cls.single_documents or not (settings.crop or settings.bucket_steps),
            "`crop` and `bucket_steps` need layout='documents': other layouts fill their rows.",
        )

    @staticmethod
    def batch_widths(longest: Ints, settings: Settings) -> Ints:
        """The width of each of some batches, given the longest input in each."""
        return np.full_like(longest, settings.seq_len)

    @abc.abstractmethod
    def cut(self, ids: Ints) -> Spans:
        """Where the tokens of these rows are."""

    @abc.abstractmethod
    def rows_with(self, document: int) -> Ints:
        """The ids of the rows that have any of a document's tokens."""

    def prepare(self) -> int:
        """Check that any indexes are whole and in the cache. Gives their number."""
        return 0


class Indexed(Layout):
    """A layout whose rows stay within a shard, and are looked up in that shard's index."""

    needs_boundaries = True
    index_name: ClassVar[str]  # it must change if the results of `index` do

    def __init__(self, array: TokenArray, settings: Settings) -> None:
        super().__init__(array, settings)
        self._deriver = Deriver(self.index_name, self.index, settings.width)
        self._row_starts = starts_of(count_rows(array.shards, self._deriver))
        self.rows = int(self._row_starts[-1])

    @staticmethod
    @abc.abstractmethod
    def index(ends: Ints, width: int) -> Index:
        """A shard's index, from the ends of its documents."""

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
