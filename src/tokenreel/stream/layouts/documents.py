"""One document a row."""

import numpy as np

from tokenreel.arrays import Ints, ceil_div
from tokenreel.errors import require
from tokenreel.store.indexes import Index
from tokenreel.stream.layouts.base import Indexed, Spans
from tokenreel.stream.settings import Settings


class Documents(Indexed):
    """A row is a document. A long one becomes windows that share one token at each boundary."""

    index_name = "documents"
    single_documents = True

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        require(
            not any(change.tokens for change in settings.schedule),
            "rows of layout='documents' vary in length, so schedule by `step`, not `tokens`.",
        )

    @staticmethod
    def batch_widths(longest: Ints, settings: Settings) -> Ints:
        multiple = settings.pad_multiple
        return np.minimum(ceil_div(longest, multiple) * multiple, settings.seq_len)

    def cut(self, ids: Ints) -> Spans:
        documents, windows = np.empty_like(ids), np.empty_like(ids)
        for shard, table, where, rows in self._look_up(ids):
            document, first_row, count = table[:, table[1].searchsorted(rows, "right") - 1]
            past = np.maximum(rows - first_row - (count - 1), 0)  # short documents since that one
            documents[where] = self._array.document_starts[shard] + document + past
            windows[where] = np.where(past > 0, 0, rows - first_row)
        starts, stops = self._array.document_spans(documents)
        starts += windows * (self._settings.width - 1)
        return Spans(np.ones_like(ids), starts, np.minimum(stops - starts, self._settings.width))

    def rows_with(self, document: int) -> Ints:
        shard, table = self._home(document)
        document -= self._array.document_starts[shard]
        listed, first_row, count = table[:, table[0].searchsorted(document, "right") - 1]
        if document > listed:  # a short one, some way after the last that is listed
            first_row, count = first_row + count - 1 + document - listed, 1
        return np.arange(count) + int(self._row_starts[shard] + first_row)

    @staticmethod
    def index(ends: Ints, width: int) -> Index:
        """For the first document and each long one: its number, first row and number of windows."""
        pairs = np.diff(ends, prepend=0) - 1
        windows = np.maximum(ceil_div(pairs, width - 1), 1)
        first_rows = np.cumsum(windows) - windows
        listed = np.union1d([0], np.flatnonzero(windows > 1))
        return Index(int(windows.sum()), np.stack([listed, first_rows[listed], windows[listed]]))
