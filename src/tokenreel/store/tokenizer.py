"""One interface to the built-in byte tokenizer and to both generations of `tokenizers`."""

import functools
import json
import os
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenreel.errors import UsageError
from tokenreel.extras import needs

BYTES_EOS, BYTES_BOS = "<|endoftext|>", "<|startoftext|>"
_BYTES_SPECIALS = (BYTES_EOS, BYTES_BOS, "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>")
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Tokenizer(Protocol):
    """Turns text into ids and back, whichever library does it."""

    library: str

    def encode(self, texts: Sequence[str], specials: bool = False) -> list[NDArray[Any]]:
        """Each text's ids alone. A special token's name is ordinary text, unless `specials`."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def vocabulary(self) -> dict[str, int]:
        """Every token and its id, added ones included."""

    def specials(self) -> list[str]: ...


def load_tokenizer(definition: bytes) -> Tokenizer:
    """`definition` is the content of a tokenizer.json. Encoding uses one thread."""
    return _Bytes() if definition == bytes_definition() else _load_with_library(definition)


@functools.lru_cache(maxsize=4)
def _load_with_library(definition: bytes) -> Tokenizer:
    with needs("build"):
        import tokenizers
    try:
        fields = _fields(definition)  # left unparsed, since the vocabulary is large
        if msgspec.json.decode(_fields(fields["model"]).get("dropout", b"null")):
            raise UsageError(
                "this tokenizer has BPE dropout, so its ids are random. "
                'Set "dropout" to null in its tokenizer.json.'
            )
        null = msgspec.Raw(b"null")
        fields.update(truncation=null, padding=null)  # both would apply silently
        loaded = tokenizers.Tokenizer.from_str(msgspec.json.encode(fields).decode())
        kind = _Compiled if hasattr(loaded, "compile") else _Legacy
        return kind(tokenizers, loaded, fields)
    except UsageError:
        raise
    except Exception as error:  # the library raises bare Exception
        raise UsageError(
            f"tokenizers {tokenizers.__version__} cannot load this tokenizer ({error!r}). "
            "Give a tokenizer.json, a folder that holds one, or a Hub name."
        ) from None


@functools.cache
def byte_alphabet() -> dict[str, int]:
    """The byte that each character of a byte-level vocabulary stands for."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))  # the other bytes are moved up here
    return {chr(byte if byte in visible else next(stand_ins)): byte for byte in range(256)}


@functools.cache
def bytes_definition() -> bytes:
    """The built-in tokenizer as a tokenizer.json, so that other tools can load it too."""
    vocabulary = byte_alphabet()
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = dict.fromkeys(["add_prefix_space", "trim_offsets", "use_regex"], False)
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": True, **flags}
            for number, token in enumerate(_BYTES_SPECIALS, 256)
        ],
        "pre_tokenizer": {"type": "ByteLevel", **byte_level},
        "decoder": {"type": "ByteLevel", **byte_level},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    return json.dumps(definition).encode()


class _Bytes:
    library = "bytes"

    def encode(self, texts: Sequence[str], specials: bool = False) -> list[NDArray[Any]]:
        if specials:
            return _load_with_library(bytes_definition()).encode(texts, specials)
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        parts = (bytes([i]) if i < 256 else _BYTES_SPECIALS[i - 256].encode() for i in ids)
        return b"".join(parts).decode(errors="replace")

    def vocabulary(self) -> dict[str, int]:
        plain: dict[str, int] = json.loads(bytes_definition())["model"]["vocab"]
        return plain | {token: number for number, token in enumerate(_BYTES_SPECIALS, 256)}

    def specials(self) -> list[str]:
        return list(_BYTES_SPECIALS)


class _Library:
    def __init__(self, module: Any, loaded: Any, fields: dict[str, msgspec.Raw]) -> None:
        self.library = f"tokenizers {module.__version__}"
        self._added = msgspec.json.decode(fields.get("added_tokens", b"[]"))
        self._model = _fields(fields["model"])
        self._tokenizer = self._prepared(module, loaded)

    def _prepared(self, module: Any, loaded: Any) -> Any:
        return loaded

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def vocabulary(self) -> dict[str, int]:
        # Several times faster than get_vocab. The library may renumber added tokens, so ask it.
        listed = msgspec.json.decode(self._model["vocab"])
        if isinstance(listed, list):  # Unigram
            listed = {token: number for number, (token, _) in enumerate(listed)}
        added = (token["content"] for token in self._added)
        return dict(listed) | {token: self._tokenizer.token_to_id(token) for token in added}

    def specials(self) -> list[str]:
        return [token["content"] for token in self._added if token.get("special")]


class _Compiled(_Library):
    """tokenizers 1.0."""

    def _prepared(self, module: Any, loaded: Any) -> Any:
        self._use_one_thread = functools.cache(lambda: module.set_max_threads(1))
        return loaded.compile()

    def encode(self, texts: Sequence[str], specials: bool = False) -> list[NDArray[Any]]:
        self._use_one_thread()  # for the whole process, so not in one that only decodes
        encodings = self._tokenizer.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=not specials
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]


class _Legacy(_Library):
    """tokenizers 0.22 and 0.23."""

    def _prepared(self, module: Any, loaded: Any) -> Any:
        self._parsing = functools.cache(lambda: module.Tokenizer.from_str(loaded.to_str()))
        loaded.encode_special_tokens = True
        return loaded

    def encode(self, texts: Sequence[str], specials: bool = False) -> list[NDArray[Any]]:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        tokenizer = self._parsing() if specials else self._tokenizer
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encodings]
