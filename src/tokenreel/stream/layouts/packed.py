"""Row i starts at token i * seq_len. With `shift`, neighbours share one token."""

import numpy as np

from tokenreel.arrays import Ints
from tokenreel.store.array import TokenArray
from tokenreel.stream.layouts.base import Spans
from tokenreel.stream.settings import Settings


class Packed:
    def __init__(self, array: TokenArray, settings: Settings) -> None:
        self._array, self._settings = array, settings
        self.rows = max(array.tokens - settings.shift, 0) // settings.seq_len

    def cut(self, ids: Ints) -> Spans:
        starts = ids * self._settings.seq_len
        return Spans(np.ones_like(ids), starts, np.full_like(ids, self._settings.width))

    def rows_with(self, document: int) -> Ints:
        [start], [stop] = self._array.document_spans(np.array([document]))
        length = self._settings.seq_len
        first = max(start - self._settings.shift, 0) // length
        return np.arange(first, min(-(-stop // length), self.rows))
