"""The bytes of text that each token stands for, from a tokenizer.json alone."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenreel.arrays import Ints
from tokenreel.store.tokenizer import byte_alphabet

_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def token_bytes(definition: str, vocab_size: int) -> Ints:
    """Of shape (vocab_size,). A special token, or an id that no token has, is 0."""
    return np.array(list(map(len, spellings(definition, vocab_size))), np.int64)


def spellings(definition: str, vocab_size: int) -> list[bytes]:
    """Each id's bytes. A special token, or an id that no token has, has none."""
    fields = json.loads(definition)
    model = fields["model"]
    byte_level = "ByteLevel" in _types([fields.get("pre_tokenizer"), fields.get("decoder")])
    spelled = {
        number: _raw_bytes(piece) if byte_level else _text_bytes(piece, model)
        for piece, number in _pieces(model).items()
    }
    for token in fields.get("added_tokens") or ():
        spelled[token["id"]] = b"" if token.get("special") else _text_bytes(token["content"], {})
    return [spelled.get(number, b"") for number in range(vocab_size)]


def tokens_by_id(definition: bytes) -> dict[int, str]:
    """Every token as the vocabulary writes it, added ones included."""
    fields = json.loads(definition)
    added = {token["id"]: token["content"] for token in fields.get("added_tokens") or ()}
    return {number: piece for piece, number in _pieces(fields["model"]).items()} | added


def _pieces(model: dict[str, Any]) -> dict[str, int]:
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):  # Unigram
        return {piece: number for number, (piece, _) in enumerate(vocabulary)}
    return dict(vocabulary)


def _raw_bytes(piece: str) -> bytes:
    try:
        return bytes(map(byte_alphabet().__getitem__, piece))
    except KeyError:  # it is written as it is, as an added token would be
        return piece.encode()


def _text_bytes(piece: str, model: dict[str, Any]) -> bytes:
    """A mark for the start or the end of a word counts as the space that it stands for."""
    if model.get("byte_fallback") and _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    text = piece.replace("▁", " ")
    if prefix := model.get("continuing_subword_prefix"):
        text = text.removeprefix(prefix) if text.startswith(prefix) else f" {text}"
    elif (suffix := model.get("end_of_word_suffix")) and text.endswith(suffix):
        text = f"{text.removesuffix(suffix)} "
    return text.encode()


def _types(part: Any) -> Iterator[str]:
    """The `type` of every stage, at any depth."""
    if isinstance(part, dict):
        yield part.get("type", "")
        part = list(part.values())
    if isinstance(part, list):
        for inner in part:
            yield from _types(inner)
