"""Fill-in-the-middle: moves a random middle part of a document to its end.

PSM   <prefix> prefix <suffix> suffix <middle> middle
SPM   <prefix> <suffix> suffix <middle> prefix middle
"""

from collections.abc import Iterator, Mapping

import numpy as np
import xxhash

from tokenreel.builder.encode.encoded import Tokens
from tokenreel.builder.source_recipe import Fim
from tokenreel.errors import UsageError
from tokenreel.store.tokenizer import Tokenizer


class Framer:
    """`wrapping` is how many tokens each frame gains afterwards, as BOS and EOS."""

    def __init__(
        self, fim: Fim, tokenizer: Tokenizer, ids: Mapping[str, int], wrapping: int
    ) -> None:
        self._fim, self._tokenizer = fim, tokenizer
        self._prefix, self._suffix, self._middle = (
            np.array([ids[token]]) for token in (fim.prefix, fim.suffix, fim.middle)
        )
        self._room = fim.chunk_tokens and fim.chunk_tokens - wrapping

    def frames(self, text: str, key: bytes) -> list[tuple[Tokens, bool]]:
        """The document's frames, and whether each was transformed. `key` is its seeded hash."""
        return [frame for frame in self._frames(text, key) if len(frame[0])]

    def _frames(self, text: str, key: bytes) -> list[tuple[Tokens, bool]]:
        tiny = len(text) < self._fim.min_characters
        if self._fim.cut == "tokens":
            [tokens] = self._tokenizer.encode([text])
            size = self._room - 3 if self._room else max(len(tokens), 1)
            chunks = [tokens[first : first + size] for first in range(0, len(tokens), size)]
            return [self._frame(chunk, key, number, tiny) for number, chunk in enumerate(chunks)]
        if not self._room:
            return [self._frame(text, key, 0, tiny)]
        return list(self._fitted(text, key, self._room))

    def _fitted(self, text: str, key: bytes, room: int) -> Iterator[tuple[Tokens, bool]]:
        """A frame's length is known only once it is tokenized: guess, and shrink until it fits."""
        start, number, take = 0, 0, room * 4
        while start < len(text):
            chunk = text[start : start + take]
            if start + take < len(text):  # end at a line, if one ends in the last quarter
                chunk = chunk[: chunk.rfind("\n", take * 3 // 4) + 1 or take]
            frame = self._frame(chunk, key, number, len(chunk) < self._fim.min_characters)
            take = max(int(len(chunk) * 0.95 * room / max(len(frame[0]), 1)), 1)
            if len(frame[0]) <= room:
                yield frame
                start, number = start + len(chunk), number + 1
            elif len(chunk) == 1:
                raise UsageError("one character does not fit in `chunk_tokens`. Raise it.")

    def _frame(
        self, chunk: str | Tokens, key: bytes, number: int, tiny: bool
    ) -> tuple[Tokens, bool]:
        apply, order, *cuts = (
            xxhash.xxh3_64_intdigest(key, seed=4 * number + draw) / 2**64 for draw in range(4)
        )
        if tiny or apply >= self._fim.rate:
            return (self._tokenizer.encode([chunk])[0] if isinstance(chunk, str) else chunk), False
        a, b = sorted(int(cut * (len(chunk) + 1)) for cut in cuts)
        if isinstance(chunk, str):
            prefix, middle, suffix = self._tokenizer.encode([chunk[:a], chunk[a:b], chunk[b:]])
        else:
            prefix, middle, suffix = chunk[:a], chunk[a:b], chunk[b:]
        if not len(prefix) + len(middle) + len(suffix):
            return prefix, False
        if order < self._fim.spm_rate:
            parts = [self._prefix, self._suffix, suffix, self._middle, prefix, middle]
        else:
            parts = [self._prefix, prefix, self._suffix, suffix, self._middle, middle]
        return np.concatenate(parts), True
