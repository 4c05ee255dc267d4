"""Equal rows, cut with no regard to documents."""

import numpy as np

from tokenreel.arrays import Bools, Ints, ceil_div
from tokenreel.store.array import TokenArray
from tokenreel.stream.layouts.base import Layout, Spans
from tokenreel.stream.settings import Settings, whole_seq_len


class Packed(Layout):
    """Row i starts at token `i * seq_len`. With `shift`, neighbours share one token.

    With `max_seq_len`, these are the whole rows, of that length.
    """

    full_rows = True

    def __init__(self, array: TokenArray, settings: Settings) -> None:
        super().__init__(array, settings)
        self._length = whole_seq_len(settings)
        self._width = self._length + settings.shift
        inputs = max(array.tokens - settings.shift, 0)
        self.rows, self.remainder_tokens = divmod(inputs, self._length)

    def cut(self, first_shards: Ints, ids: Ints) -> Spans:
        starts = self._array.token_starts[first_shards] + ids * self._length
        return Spans(np.ones_like(ids), starts, np.full_like(ids, self._width))

    def cuts(self, starts: Ints, stops: Ints) -> Bools:
        cut: Bools = stops - starts + starts % self._length > self._width
        return cut

    def rows_with(self, document: int) -> Ints:
        [start], [stop] = self._array.document_spans(np.array([document]))
        return self._rows_between(start, stop)

    def rows_of_shard(self, shard: int) -> Ints:
        return self._rows_between(*self._array.token_starts[shard : shard + 2])

    def unshared(self, spans: Spans) -> Spans:
        return spans._replace(lengths=spans.lengths - self._settings.shift)

    def _rows_between(self, start: int, stop: int) -> Ints:
        first = max(start - self._settings.shift, 0) // self._length
        return np.arange(first, min(ceil_div(stop, self._length), self.rows))
