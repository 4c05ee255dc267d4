"""Records that are more than a text: conversations, prompts with completions, and given ids."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokenreel.arrays import Bools, Ints

IGNORED = -100  # the label of a token that is not trained

Message = dict[str, Any]


class Malformed(Exception):
    """Why a record is broken."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]  # the record's own, for the template
    prompt_messages: int  # how many of them were given as a prompt, and so are not trained


class Pair(NamedTuple):
    prompt: str
    completion: str


class Ids(NamedTuple):
    tokens: Ints
    trained: Bools | None


class Example(NamedTuple):
    """One of those three, with what is hashed of it."""

    value: Conversation | Pair | Ids
    content: bytes  # chooses its split
    whole: bytes  # shows whether it has changed
    mended: bool = False  # it had lone surrogates
    remarks: tuple[str, ...] = ()  # the report's counts that it adds to

    @classmethod
    def of(cls, value: Conversation | Pair) -> "Example":
        try:
            return cls(value, msgspec.json.encode(_content(value)), msgspec.json.encode(value))
        except UnicodeEncodeError:
            fields = json.loads(without_surrogates(json.dumps(value, ensure_ascii=False)))
            return cls.of(type(value)(*fields))._replace(mended=True)


def without_surrogates(text: str) -> str:
    """Lone ones become U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, dict):  # a tool's reply
        return json.dumps(content, ensure_ascii=False, default=str)
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def given_ids(values: Mapping[str, Any], labels: bool) -> Example:
    """`values` has the ids by their key, and then perhaps their `labels`, or else a mask."""
    main, *others = values
    ids = _integers(main, values[main])
    trained = None
    for key in others:
        given = _integers(key, values[key], or_booleans=not labels)
        if len(given) != len(ids):
            raise Malformed(f"{key!r} has {len(given):,} items, and {main!r} has {len(ids):,}")
        trained = given != IGNORED if labels else given != 0
        if len(wrong := np.flatnonzero(trained & (given != (ids if labels else 1)))):
            at = wrong[0]
            right = (
                f"{IGNORED} or its id, {ids[at]}; labels are not shifted" if labels else "0 or 1"
            )
            raise Malformed(f"item {at} of {key!r} is {given[at]}, and must be {right}")
    content = ids.tobytes()
    return Example(Ids(ids, trained), content, content + (b"" if trained is None else trained.data))


def parsed(value: Any, what: str) -> Any:
    """Tables and CSV files hold nested values as JSON strings."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        as_python = "; it looks like Python, so save it with json.dumps" * value.startswith(
            ("[{'", "{'")
        )
        raise Malformed(f"{what} is text, and not valid JSON{as_python}") from None


def _integers(key: str, value: Any, or_booleans: bool = False) -> Ints:
    if isinstance(value, np.ndarray) and value.dtype.kind in ("iub" if or_booleans else "iu"):
        return value.astype(np.int64)
    try:
        kind = list[int | bool] if or_booleans else list[int]
        return np.array(msgspec.convert(parsed(value, repr(key)), kind), np.int64)
    except (msgspec.ValidationError, OverflowError):
        raise Malformed(f"{key!r} is not a list of whole numbers") from None


def _content(value: Conversation | Pair) -> list[tuple[str, str]]:
    if isinstance(value, Pair):
        return [("user", value.prompt), ("assistant", value.completion)]
    return [(message["role"], text_of(message)) for message in value.messages]
