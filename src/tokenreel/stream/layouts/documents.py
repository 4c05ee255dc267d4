"""One document a row."""

import numpy as np

from tokenreel.arrays import Ints, ceil_div, starts_of
from tokenreel.errors import require
from tokenreel.store.indexes.file import Index
from tokenreel.stream.layouts.base import Indexed, Spans
from tokenreel.stream.settings import Settings


class Documents(Indexed):
    """A row is a document. A long one becomes windows that share one token at each boundary."""

    index_name = "documents2"
    index_columns = 1
    single_documents = True

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        require(
            not any(change.tokens or change.ramp_tokens for change in settings.schedule),
            "rows of layout='documents' vary in length, so schedule by `step`, not `tokens`.",
        )

    @staticmethod
    def batch_widths(longest: Ints, settings: Settings) -> Ints:
        multiple = settings.pad_multiple
        return np.minimum(ceil_div(longest, multiple) * multiple, settings.seq_len)

    def cut(self, first_shards: Ints, ids: Ints) -> Spans:
        parts = self._indexes.parts
        [leaders] = self._indexes.columns
        shards, rows = self._shards_of(first_shards, ids)
        rows += parts.bases[shards]
        part = parts.parts_at(rows)
        first_rows, stop_rows = parts.spans(part, np.ones_like(part))
        places = leaders.starts[shards] + part - parts.ends.starts[shards]
        leader, next_leader = leaders.take(places, np.full_like(places, 2)).reshape(-1, 2).T
        past = np.maximum(next_leader - leader - (stop_rows - rows), 0)  # documents after it

        documents = self._array.document_starts[shards] + leader + past
        offsets = np.where(past > 0, 0, rows - first_rows) * (self._settings.width - 1)
        starts, stops = self._array.document_spans(documents)
        lengths = np.minimum(stops - starts - offsets, self._settings.width)
        return Spans(np.ones_like(ids), starts + offsets, lengths, documents, offsets)

    def rows_with(self, document: int) -> Ints:
        shard, number, ends = self._home(document)
        windows = _windows(ends, self._settings.width)
        first = self._indexes.row_starts[shard] + windows[:number].sum()
        return np.arange(first, first + windows[number])

    def unshared(self, spans: Spans) -> Spans:
        _, stops = self._array.document_spans(spans.documents)
        return spans._replace(lengths=spans.lengths - (spans.starts + spans.lengths < stops))

    @staticmethod
    def index(ends: Ints, width: int) -> Index:
        """The first document and each long one lead a part, which has the short ones after it too.
        The column has those leaders, and then the number of documents.

        >>> rows, ends, [leaders] = Documents.index(np.array([3, 21, 26]), width=8)
        >>> rows, ends.tolist(), leaders.tolist()
        (5, [1, 5], [0, 1, 3])
        """
        windows = _windows(ends, width)
        leaders = np.union1d([0, len(ends)], np.flatnonzero(windows > 1))
        return Index(int(windows.sum()), starts_of(windows)[leaders[1:]], [leaders])


def _windows(ends: Ints, width: int) -> Ints:
    """How many rows each document makes."""
    pairs = np.diff(ends, prepend=0) - 1
    return np.maximum(ceil_div(pairs, width - 1), 1)
