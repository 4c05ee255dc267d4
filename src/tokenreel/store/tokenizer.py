"""One interface to the built-in byte tokenizer and to both generations of `tokenizers`."""

import abc
import functools
import json
import os
from collections.abc import Mapping, Sequence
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

    def hidden(self) -> list[str]:
        """The special tokens that its model would make from ordinary text, and is kept from."""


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
        kind = _Compiled if hasattr(tokenizers.Tokenizer, "compile") else _Legacy
        return kind(tokenizers, fields)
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

    def hidden(self) -> list[str]:
        return []


class _Library(abc.ABC):
    def __init__(self, module: Any, fields: dict[str, msgspec.Raw]) -> None:
        self.library = f"tokenizers {module.__version__}"
        self._module = module
        self._fields = fields
        self._added = msgspec.json.decode(fields.get("added_tokens", b"[]"))
        self._model = _fields(fields["model"])
        self._tokenizer = self._load(fields)

    def _load(self, fields: Mapping[str, Any]) -> Any:
        return self._module.Tokenizer.from_str(msgspec.json.encode(fields).decode())

    @abc.abstractmethod
    def _encode(self, tokenizer: Any, texts: Sequence[str], specials: bool) -> list[NDArray[Any]]:
        """As `encode`, with one that `_load` gave."""

    def encode(self, texts: Sequence[str], specials: bool = False) -> list[NDArray[Any]]:
        return self._encode(self._tokenizer if specials else self._for_text, texts, specials)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def vocabulary(self) -> dict[str, int]:
        listed = msgspec.json.decode(self._model["vocab"])  # several times faster than get_vocab
        if isinstance(listed, list):  # Unigram
            listed = {token: number for number, (token, _) in enumerate(listed)}
        return dict(listed) | self._added_ids

    def specials(self) -> list[str]:
        return [token["content"] for token in self._added if token.get("special")]

    def hidden(self) -> list[str]:
        names = [name for name in self.specials() if len(name) > 1]
        if "merges" not in self._model:  # any piece of such a model can come from text
            pieces = msgspec.json.decode(self._model["vocab"])
            return sorted(dict(pieces).keys() & names)
        made = zip(names, self._encode(self._tokenizer, names, False), strict=True)
        return [name for name, ids in made if self._added_ids[name] in ids]

    @functools.cached_property
    def _added_ids(self) -> dict[str, int]:
        """The library may renumber added tokens, so ask it."""
        added = getattr(self._tokenizer, "added_tokens", None)  # its name since 1.0
        added = self._tokenizer.get_added_tokens_decoder() if added is None else added
        return {token.content: number for number, token in added.items()}

    @functools.cached_property
    def _for_text(self) -> Any:
        hidden = self.hidden()
        return self._load(_renamed(self._fields, hidden)) if hidden else self._tokenizer


def _renamed(fields: dict[str, msgspec.Raw], tokens: Sequence[str]) -> dict[str, Any]:
    """A definition in which no text can spell these tokens. Every id stays as it was."""
    mark = os.urandom(8).hex()
    names = {token: f"\ue000{mark}{number}" for number, token in enumerate(tokens)}
    model = msgspec.json.decode(fields["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(piece, piece): n for piece, n in model["vocab"].items()}
    if unknown := model.get("unk_token"):
        model["unk_token"] = names.get(unknown, unknown)
    if "merges" in model:
        pairs = (one.split(" ") if isinstance(one, str) else one for one in model["merges"])
        model["merges"] = [
            pair for pair in pairs if names.keys().isdisjoint([*pair, "".join(pair)])
        ]
    added = [
        token | {"content": names.get(token["content"], token["content"])}
        for token in msgspec.json.decode(fields["added_tokens"])
    ]
    return {**fields, "model": model, "added_tokens": added, "post_processor": None}


class _Compiled(_Library):
    """tokenizers 1.0."""

    def _load(self, fields: Mapping[str, Any]) -> Any:
        return super()._load(fields).compile()

    def _encode(self, tokenizer: Any, texts: Sequence[str], specials: bool) -> list[NDArray[Any]]:
        _use_one_thread(self._module)  # for the whole process, so not in one that only decodes
        encodings = tokenizer.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=not specials
        )
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]


@functools.cache
def _use_one_thread(module: Any) -> None:
    module.set_max_threads(1)


class _Legacy(_Library):
    """tokenizers 0.22 and 0.23."""

    def _load(self, fields: Mapping[str, Any]) -> Any:
        loaded = super()._load(fields)
        loaded.encode_special_tokens = True
        return loaded

    @functools.cached_property
    def _parsing(self) -> Any:
        return super()._load(self._fields)

    def _encode(self, tokenizer: Any, texts: Sequence[str], specials: bool) -> list[NDArray[Any]]:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        tokenizer = self._parsing if specials else tokenizer
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encodings]
