"""Keeps special tokens and their spelled-out names apart, and finds places among tokens.

A rendered conversation has both: the template's names must become special ids, and those typed in
a message must not. So typed ones are swapped for stand-ins before rendering, and back as it is
encoded.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from tokenreel.arrays import Bools, Ints
from tokenreel.builder.encode.encoded import Tokens
from tokenreel.builder.encode.names import Names
from tokenreel.builder.inputs.examples import Malformed
from tokenreel.store.manifest import TokenizerInfo
from tokenreel.store.token_bytes import token_bytes
from tokenreel.store.tokenizer import Tokenizer, load_tokenizer

_STAND_IN = "TYPED7Q3XZ"  # letters and digits pass through a template's filters unchanged
_MARK = os.urandom(12).hex()  # no message can spell this, and no id depends on it
_STAND_INS = re.compile(rf"{_STAND_IN}(\d+)Z")
_SPECIAL_WIDTH = 2**20  # more than any space that a special token swallows
_MOST_REMEMBERED = 256  # characters of a text whose width is kept

Span = tuple[int, int]  # a start and a stop, in characters
Encode = Callable[[str], Tokens]


class Specials:
    """A tokenizer, with what is worked out about its special tokens once for each worker."""

    def __init__(self, definition: bytes, info: TokenizerInfo) -> None:
        self.tokenizer = load_tokenizer(definition)
        self._definition = definition
        self._info = info
        self._ids = {
            name: info.special_ids[name]
            for name in self.tokenizer.specials()
            if name in info.special_ids
        }
        self.names = Names(self._ids)
        self._remembered_width = functools.lru_cache(maxsize=1024)(self._width)

    def typed_in(self, value: object) -> bool:
        """Whether any string has a name, at any depth."""
        try:
            return self._in_json.occur_in(msgspec.json.encode(value).decode())
        except UnicodeEncodeError:
            raise Malformed("JSON text inside it has a lone surrogate") from None

    def escaped(self, value: Any) -> Any:
        """With a stand-in for each name, at any depth."""
        if isinstance(value, str):
            return self._escapable.pattern.sub(lambda name: self._stand_ins[name[0]], value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list) else value

    def encode_parsed(self, text: str) -> Tokens:
        return self.tokenizer.encode([text], specials=True)[0]

    def encode_escaped(self, text: str) -> Tokens:
        """Names become special ids, and stand-ins the ordinary tokens of their names."""
        tokenizer, real_ids = self._marked_tokenizer
        text = self.names.pattern.sub(lambda name: self._mark(name[0]), text)
        typed = list(self._stand_ins)
        text = _STAND_INS.sub(lambda number: typed[int(number[1])], text)
        ids: Tokens = real_ids[tokenizer.encode([text])[0]]
        return ids

    def tokens_in(self, spans: Sequence[Span], text: str, ids: Tokens, encode: Encode) -> Bools:
        """Whether each token has any part in those spans. `ids` is `encode(text)`.

        tokenizers 1.0 gives no offsets. So a place is measured from the special token before it, by
        the width of the tokens that the text between them makes on its own. To place the start of
        "Hi" in "<|im_start|>assistant\\nHi", it encodes "<|im_start|>assistant\\n", and goes as far
        into `ids` from that special token. Widths are bytes as the vocabulary spells them, so
        normalizing and added spaces count alike on both sides.
        """
        widths = self._widths[ids]
        ends = widths.cumsum()
        anchors = [name for name in self.names.pattern.finditer(text) if name[0] != self._unknown]
        anchor_ends = ends[widths == _SPECIAL_WIDTH].tolist()
        if len(anchors) != len(anchor_ends):
            raise Malformed(
                f"its text names {len(anchors)} special tokens, and the tokenizer makes "
                f"{len(anchor_ends)}, so its mask is uncertain"
            )
        places = []
        passed = 0  # anchors
        for edge in (edge for span in spans for edge in span):
            while passed < len(anchors) and anchors[passed].end() <= edge:
                passed += 1
            since = text[anchors[passed - 1].start() if passed else 0 : edge]
            measure = self._width if len(since) > _MOST_REMEMBERED else self._remembered_width
            base = anchor_ends[passed - 1] - _SPECIAL_WIDTH if passed else 0
            places.append(base + measure(since, encode))
        starts = ends.searchsorted(places[::2], "right").tolist()
        lasts = ends.searchsorted(places[1::2]).tolist()
        inside = np.zeros(len(ids), np.bool_)
        for start, last in zip(starts, lasts, strict=True):
            inside[start : last + 1] = True
        return inside

    def tokens_within(self, prefix: Tokens, ids: Tokens) -> int:
        """How many of a text's tokens lie wholly in a start of it, which alone makes `prefix`."""
        return int(self._widths[ids].cumsum().searchsorted(self._widths[prefix].sum(), "right"))

    def _mark(self, name: str) -> str:
        return f"\ue000{_MARK}{self._ids[name]}\ue000"

    def _width(self, text: str, encode: Encode) -> int:
        return int(self._widths[encode(text)].sum())

    @functools.cached_property
    def _widths(self) -> Ints:
        """Each token's bytes of text, but for special ones."""
        widths = np.maximum(token_bytes(self._definition.decode(), self._info.vocab_size), 1)
        widths[[n for name, n in self._ids.items() if name != self._unknown]] = _SPECIAL_WIDTH
        return widths

    @functools.cached_property
    def _unknown(self) -> str | None:
        """The special token that a tokenizer makes from text without being named."""
        model = json.loads(self._definition)["model"]
        number = model.get("unk_id")  # Unigram
        name: str | None = model.get("unk_token") if number is None else model["vocab"][number][0]
        return name

    @functools.cached_property
    def _stand_ins(self) -> dict[str, str]:
        """By what they stand for. The start of a stand-in needs one too, should it be typed."""
        return {name: f"{_STAND_IN}{i}Z" for i, name in enumerate([_STAND_IN, *self._ids])}

    @functools.cached_property
    def _escapable(self) -> Names:
        return Names(self._stand_ins)

    @functools.cached_property
    def _in_json(self) -> Names:
        return Names(json.dumps(name, ensure_ascii=False)[1:-1] for name in self._ids)

    @functools.cached_property
    def _marked_tokenizer(self) -> tuple[Tokenizer, Ints]:
        """One with an ordinary added token for each special one, and each of its ids' real id."""
        fields = json.loads(self._definition)
        specials = [token for token in fields["added_tokens"] if token["content"] in self._ids]
        marks = {self._mark(token["content"]): token for token in specials}
        fields["added_tokens"] += [
            token | {"id": number, "content": mark, "special": False, "normalized": False}
            for number, (mark, token) in enumerate(marks.items(), self._info.vocab_size)
        ]
        tokenizer = load_tokenizer(json.dumps(fields).encode())
        ids = tokenizer.vocabulary()
        real_ids = np.arange(max(ids.values()) + 1)
        for mark, token in marks.items():
            real_ids[ids[mark]] = self._ids[token["content"]]
        return tokenizer, real_ids
