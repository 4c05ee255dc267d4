"""Equal rows, cut with no regard to documents."""

import numpy as np

from tokenreel.arrays import Bools, Ints, ceil_div
from tokenreel.store.array import TokenArray
from tokenreel.stream.layouts.base import Layout, Spans
from tokenreel.stream.settings import Settings


class Packed(Layout):
    """Row i starts at token `i * seq_len`. With `shift`, neighbours share one token."""

    full_rows = True

    def __init__(self, array: TokenArray, settings: Settings) -> None:
        super().__init__(array, settings)
        inputs = max(array.tokens - settings.shift, 0)
        self.rows, self.remainder_tokens = divmod(inputs, settings.seq_len)

    def cut(self, first_shards: Ints, ids: Ints) -> Spans:
        starts = self._array.token_starts[first_shards] + ids * self._settings.seq_len
        return Spans(np.ones_like(ids), starts, np.full_like(ids, self._settings.width))

    def cuts(self, starts: Ints, stops: Ints) -> Bools:
        cut: Bools = stops - starts + starts % self._settings.seq_len > self._settings.width
        return cut

    def rows_with(self, document: int) -> Ints:
        [start], [stop] = self._array.document_spans(np.array([document]))
        return self._rows_between(start, stop)

    def rows_of_shard(self, shard: int) -> Ints:
        return self._rows_between(*self._array.token_starts[shard : shard + 2])

    def unshared(self, spans: Spans) -> Spans:
        return spans._replace(lengths=spans.lengths - self._settings.shift)

    def _rows_between(self, start: int, stop: int) -> Ints:
        seq_len = self._settings.seq_len
        first = max(start - self._settings.shift, 0) // seq_len
        return np.arange(first, min(ceil_div(stop, seq_len), self.rows))
