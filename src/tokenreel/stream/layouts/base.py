"""What every layout answers, and what those with an index share."""

import abc
from typing import ClassVar, NamedTuple

import numpy as np

from tokenreel.arrays import NONE, Bools, Ints, starts_of
from tokenreel.errors import require
from tokenreel.store.array import TokenArray
from tokenreel.store.indexes.file import Deriver, Index
from tokenreel.store.indexes.indexes import Indexes, Submit, prepare
from tokenreel.stream.settings import Settings


class Spans(NamedTuple):
    """Rows as spans of tokens: row i is the next `counts[i]` spans, end to end.

    The last two are empty, unless the layout cuts each span from one document.
    """

    counts: Ints  # (rows,)
    starts: Ints  # (spans,)
    lengths: Ints  # (spans,)
    documents: Ints = NONE  # (spans,)
    offsets: Ints = NONE  # (spans,) where each starts in its document

    @property
    def row_lengths(self) -> Ints:
        if len(self.counts) == len(self.lengths):
            return self.lengths
        return np.diff(starts_of(self.lengths)[starts_of(self.counts)])


class Layout(abc.ABC):
    """The rows of an array of tokens. The class says what holds for those of any."""

    full_rows: ClassVar[bool] = False  # each has `Settings.width` tokens, and so no padding
    single_documents: ClassVar[bool] = False  # each is one document, or a window of one
    keeps_order: ClassVar[bool] = True  # their ids follow the order of the documents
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

    @property
    def spans_a_row(self) -> float:
        """About how many places in the tokens a row is read from."""
        array = self._array
        if self.single_documents or (self.full_rows and array.stored is array):
            return 1
        if self.full_rows:  # a view's documents lie apart
            return 1 + array.documents / max(self.rows, 1)
        # A document has a piece for each width of it, and then the rest.
        pieces = max(array.documents, array.documents / 2 + array.tokens / self._settings.width)
        return pieces / max(self.rows, 1)

    @property
    def whole_tokens(self) -> int:
        """A document of up to this many tokens is whole in one row, wherever it lies."""
        return 0 if self.full_rows or self._settings.crop else self._settings.width

    def cuts(self, starts: Ints, stops: Ints) -> Bools:
        """Whether each of the documents that lie there is not whole in one row."""
        return stops - starts > self.whole_tokens

    @abc.abstractmethod
    def cut(self, first_shards: Ints, ids: Ints) -> Spans:
        """Where the tokens of some rows are. Each id counts from its source's first shard."""

    @abc.abstractmethod
    def rows_with(self, document: int) -> Ints:
        """The ids of the rows that have any of a document's tokens."""

    @abc.abstractmethod
    def rows_of_shard(self, shard: int) -> Ints:
        """The ids of the rows that have any of a shard's tokens."""

    def unshared(self, spans: Spans) -> Spans:
        """Without the last token of a row, where the next row has it too."""
        return spans

    @classmethod
    def prepare(cls, array: TokenArray, settings: Settings, submit: Submit) -> None:
        """See that any indexes are whole and in the cache."""
        return


class Indexed(Layout):
    """A layout whose rows stay within a shard, and are looked up in that shard's index."""

    needs_boundaries = True
    index_name: ClassVar[str]  # it must change if the results of `index` do
    index_columns: ClassVar[int]

    def __init__(self, array: TokenArray, settings: Settings) -> None:
        super().__init__(array, settings)
        self._indexes = Indexes(array.shards, self.deriver(settings))
        self.rows = int(self._indexes.row_starts[-1])

    @staticmethod
    @abc.abstractmethod
    def index(ends: Ints, width: int) -> Index:
        """A shard's index, from the ends of its documents."""

    @classmethod
    def prepare(cls, array: TokenArray, settings: Settings, submit: Submit) -> None:
        prepare(array.shards, cls.deriver(settings), submit)

    @classmethod
    def deriver(cls, settings: Settings) -> Deriver:
        return Deriver.of(cls.index_name, cls.index, cls.index_columns, settings.width)

    def rows_of_shard(self, shard: int) -> Ints:
        return np.arange(*self._indexes.row_starts[shard : shard + 2])

    def _shards_of(self, first_shards: Ints, ids: Ints) -> tuple[Ints, Ints]:
        """Each row's shard, and its number in that."""
        starts = self._indexes.row_starts
        rows = starts[first_shards] + ids
        shards = starts.searchsorted(rows, "right") - 1
        return shards, rows - starts[shards]

    def _home(self, document: int) -> tuple[int, int, Ints]:
        """A document's shard, its number in that, and the ends of that shard's documents."""
        starts = self._array.document_starts
        shard = int(starts.searchsorted(document, "right")) - 1
        return shard, document - int(starts[shard]), self._array.shards[shard].read_ends()
