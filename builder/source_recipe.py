"""What one source of a recipe reads, and how. docs/recipes.md describes each key."""

import codecs
import datetime
import math
import os
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import force_setattr

from tokenreel.errors import UsageError, require
from tokenreel.store.fields import TAKEN_NAMES, TAKEN_NAMES_WITH_STATE, Field
from tokenreel.store.manifest import Split
from tokenreel.values import Value, convert

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Paths = tuple[str, ...] | str
_Key = Annotated[str, msgspec.Meta(min_length=1)]

INPUT_KEYS = ("inputs", "validation_inputs", "test_inputs")
RESERVED_VARIABLES = frozenset({"messages", "add_generation_prompt"})  # of a chat template


class Fim(Value, frozen=True, omit_defaults=True):
    """Fill-in-the-middle."""

    rate: Share = 0.5
    spm_rate: Share = 0.5
    cut: Literal["characters", "tokens"] = "characters"
    min_characters: Annotated[int, msgspec.Meta(ge=0)] = 16
    chunk_tokens: Annotated[int, msgspec.Meta(ge=32)] | None = None
    prefix: str = "<|fim_prefix|>"
    middle: str = "<|fim_middle|>"
    suffix: str = "<|fim_suffix|>"

    def __post_init__(self) -> None:
        if len({self.prefix, self.middle, self.suffix}) < 3:
            raise UsageError("the three sentinels must differ, or frames could not be undone.")


class Chat(Value, frozen=True, omit_defaults=True):
    """How conversations become tokens. The limit on length also suits prompts and given ids."""

    key: _Key | None = None
    template: _Key | None = None
    variables: dict[str, Any] = {}
    date: datetime.date = datetime.date(2026, 1, 1)
    train_on: Literal["assistant", "last", "all"] = "assistant"
    max_tokens: Annotated[int, msgspec.Meta(ge=2, le=2**40)] | None = None
    too_long: Literal["drop", "truncate", "fail"] = "drop"

    def __post_init__(self) -> None:
        require(self.max_tokens or self.too_long == "drop", "`too_long` needs `max_tokens`.")
        require(
            RESERVED_VARIABLES.isdisjoint(self.variables),
            f"`variables` cannot set {' or '.join(sorted(RESERVED_VARIABLES))}. Leave that out.",
        )


class SourceRecipe(Value, frozen=True, omit_defaults=True):
    inputs: _Paths
    validation_inputs: _Paths = ()
    test_inputs: _Paths = ()
    weight: float | None = None
    shuffle_files: bool = False
    format: Literal["json", "parquet", "arrow", "csv", "text"] | None = None
    text_key: str = "text"
    id_key: str = "id"
    document: Literal["file", "line", "paragraph"] = "file"
    encoding: str | None = None
    delimiter: Annotated[str, msgspec.Meta(min_length=1, max_length=1)] | None = None
    quotes: bool = True
    fim: Fim | None = None
    fields: tuple[str, ...] | str = ()
    chat: Chat | str | None = None
    prompt_key: _Key | None = None
    completion_key: _Key | None = None
    tokens_key: _Key | None = None
    labels_key: _Key | None = None
    mask_key: _Key | None = None
    parse_special_tokens: bool = False
    records_key: _Key | None = None
    separator: Annotated[str, msgspec.Meta(min_length=1, max_length=1000)] | None = None

    def __post_init__(self) -> None:
        for key in INPUT_KEYS:
            paths = getattr(self, key)
            paths = [paths] if isinstance(paths, str) else paths
            if not all(paths) or any("\0" in path for path in paths):
                raise UsageError(f"`{key}` has a path that is empty or holds NUL.")
            force_setattr(self, key, tuple(p if "://" in p else os.path.normpath(p) for p in paths))
        if not self.inputs:
            raise UsageError("`inputs` is empty. Name a file, a folder or a glob.")
        if self.weight is not None and not 0 < self.weight < math.inf:
            raise UsageError(f"the weight is {self.weight}. Use a finite number above zero.")
        listed = self.fields.split(",") if isinstance(self.fields, str) else self.fields
        force_setattr(self, "fields", tuple(filter(None, map(str.strip, listed))))
        check_fields(self.named_fields)
        if isinstance(self.chat, str):
            force_setattr(self, "chat", convert({"key": self.chat}, Chat, "chat"))
        self._check_content()
        if self.encoding:
            try:
                "".encode(self.encoding)
                force_setattr(self, "encoding", codecs.lookup(self.encoding).name)
            except LookupError:
                raise UsageError(
                    f"{self.encoding!r} is not an encoding. Try utf-8, utf-16-le or cp1252."
                ) from None

    def _check_content(self) -> None:
        options = self.options
        named = [options.key, self.prompt_key, self.tokens_key, self.text_key != "text"]
        require(
            sum(map(bool, named)) <= 1,
            "a source reads one of `text_key`, `chat`'s key, `prompt_key` and `tokens_key`. Make "
            "a source for each.",
        )
        require(
            bool(self.completion_key) == bool(self.prompt_key) or options.key,
            "`prompt_key` and `completion_key` go together. Give both.",
        )
        require(
            self.tokens_key or not (self.labels_key or self.mask_key),
            "`labels_key` and `mask_key` describe given ids, so they need `tokens_key`.",
        )
        keys = self.content_keys
        require(
            len(set(keys.values())) == len(keys), f"{' and '.join(keys)} name one key. Name two."
        )
        require(
            not (self.labels_key and self.mask_key), "give `labels_key` or `mask_key`, not both."
        )
        require(
            not self.tokens_key
            or options == Chat(max_tokens=options.max_tokens, too_long=options.too_long),
            "given ids are not rendered, so `chat` can set only their `max_tokens` and `too_long`.",
        )
        require(
            not (self.chat and self.text_key != "text"),
            "`chat` does not read `text_key`. Name the conversation's key in `chat`.",
        )
        require(
            not self.separator or self.document == "file",
            "`separator` and `document` each say where a document ends. Give one.",
        )
        require(
            not self.fim or not (self.has_examples or self.parse_special_tokens),
            "`fim` cuts plain text anywhere, so it suits neither conversations, prompts, given ids "
            "nor `parse_special_tokens`.",
        )

    @property
    def options(self) -> Chat:
        """`chat`, or its defaults."""
        return self.chat if isinstance(self.chat, Chat) else Chat()

    @property
    def has_examples(self) -> bool:
        """Its records are not plain texts, but conversations, prompts or ids."""
        return bool(self.chat or self.prompt_key or self.tokens_key)

    @property
    def masked(self) -> bool:
        return bool(self.labels_key or self.mask_key) if self.tokens_key else self.has_examples

    @property
    def always_rendered(self) -> bool:
        """Every record goes through a chat template, even a prompt that is a plain string."""
        has_plain_prompts = self.prompt_key and not self.options.template
        return bool(self.chat and not self.tokens_key and not has_plain_prompts)

    @property
    def content_keys(self) -> dict[str, str]:
        """The keys that each record must have, in order, by the flags that name them."""
        if not self.has_examples:
            return {"--text-key": self.text_key}
        named = {
            "--chat": None
            if self.prompt_key or self.tokens_key
            else self.options.key or "messages",
            "--prompt-key": self.prompt_key,
            "--completion-key": self.completion_key,
            "--tokens-key": self.tokens_key,
            "--labels-key": self.labels_key,
            "--mask-key": self.mask_key,
        }
        return {flag: key for flag, key in named.items() if key}

    @property
    def named_fields(self) -> list[Field]:
        """By name. One with no path is to be dropped."""
        pairs = (text.partition("=") for text in self.fields)
        return sorted(
            Field(first.strip(), path.strip())
            if renamed
            else Field(first.rpartition(".")[2], first)
            for first, renamed, path in pairs
        )

    @property
    def feeds(self) -> dict[Split, Sequence[str]]:
        """The inputs given for each split, in the order that they are read."""
        feeds: dict[Split, Sequence[str]] = {
            "validation": self.validation_inputs,
            "test": self.test_inputs,
            "train": self.inputs,
        }
        return {split: paths for split, paths in feeds.items() if paths}


def check_fields(fields: Sequence[Field]) -> None:
    """SQL does not tell names apart by their case."""
    taken = {*TAKEN_NAMES, *TAKEN_NAMES_WITH_STATE, ""}
    for name, path in fields:
        if name.lower() in taken or name.lower().startswith("tokenreel_") or not name.isprintable():
            raise UsageError(
                f"the field {path!r} cannot have the column {name!r}. Give it another, as in "
                f"`--fields record_{name}={path}`."
            )
        taken.add(name.lower())
