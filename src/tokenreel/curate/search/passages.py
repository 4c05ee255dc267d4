"""What to look for: a passage's bytes, and the tokens that it has wherever it stands.

A passage's first and last words are tokenized together with their neighbours, so only the words
between them can be relied on. Those tell where to look, and the bytes then decide.
"""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenreel.arrays import Ints, starts_of
from tokenreel.store.token_bytes import spellings
from tokenreel.store.tokenizer import Tokenizer

NO_TEXT = b"\xff"  # what a special token is spelled as. No UTF-8 has this byte.

_WORD_GAP = re.compile(rb"(?<=\S) (?=\S)")


class Passage(NamedTuple):
    """A text, as it would be in the shards."""

    spelled: bytes
    inner: tuple[int, ...]  # the tokens of its whole inner words, if it has any
    not_first: bool  # it starts with a space, which the tokenizer also puts before every document


class Speller:
    """Turns ids into the bytes that they stand for, far faster than a tokenizer decodes."""

    def __init__(self, definition: bytes, vocab_size: int) -> None:
        self.words = [word or NO_TEXT for word in spellings(definition.decode(), vocab_size)]

    @functools.cached_property
    def _table(self) -> Any:
        """Made from buffers, since `pa.array` would take half a second to import pandas."""
        buffers = starts_of(list(map(len, self.words))), b"".join(self.words)
        return pa.Array.from_buffers(
            pa.large_binary(), len(self.words), [None, *map(pa.py_buffer, buffers)]
        )

    def spell(self, ids: NDArray[Any]) -> tuple[NDArray[np.uint8], Ints]:
        """The bytes end to end, and where each token's start, then the total."""
        indices = pa.Array.from_buffers(
            pa.from_numpy_dtype(ids.dtype), len(ids), [None, pa.py_buffer(ids)]
        )
        _, offsets, data = self._table.take(indices).buffers()
        edges = np.frombuffer(offsets, np.int64, len(ids) + 1)
        return np.frombuffer(data, np.uint8, edges[-1]), edges

    def passages(self, tokenizer: Tokenizer, texts: Sequence[str]) -> list[Passage]:
        """A text with anything that the tokenizer has no token for is spelled as nothing."""
        probe, *encoded = (ids.tolist() for ids in tokenizer.encode(["a", *texts]))
        adds_space = b"".join(self.words[token] for token in probe).startswith(b" ")
        # A few vocabularies have tokens that reach from one word into the next.
        joins = {pair for word in self.words for pair in re.findall(rb"\S ", word)}
        return [
            self._passage(text, ids, adds_space, joins)
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def _passage(self, text: str, ids: list[int], adds_space: bool, joins: set[bytes]) -> Passage:
        words = [self.words[token] for token in ids]
        spelled = b"".join(words)
        token_at = {at: i for i, at in enumerate(itertools.accumulate(map(len, words), initial=0))}
        gaps = (gap.start() for gap in _WORD_GAP.finditer(spelled))
        cuts = [
            token_at[at] for at in gaps if at in token_at and spelled[at - 1 : at + 1] not in joins
        ]
        if spelled in (text.encode(), f" {text}".encode()):
            spelled = text.encode()
        elif core := spelled.strip(b" "):  # the tokenizer has normalized it
            before = text[0].isspace() and not core[:1].isspace()
            after = text[-1].isspace() and not core[-1:].isspace()
            spelled = b" " * before + core + b" " * after
        if NO_TEXT in spelled or not spelled.strip():  # one unknown token would match any other
            spelled = b""
        inner = tuple(ids[cuts[0] : cuts[-1]]) if cuts else ()
        return Passage(spelled, inner, adds_space and spelled.startswith(b" "))
