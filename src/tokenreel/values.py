"""Immutable values, validated once at the edge: from arguments, YAML, JSON or the wire."""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from tokenreel.errors import UsageError
from tokenreel.wording import suggest, wrong_choice

T = TypeVar("T")

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,99}")

_KINDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a mapping such as {name: value}",
    "null": "nothing",
}
_PHRASES = {
    "Expected": "expected",
    ", got ": ", not ",
    "whole number, not a number": "whole number, with no decimal point",
    "length >= ": "length at least ",
    "length <= ": "length at most ",
    " >= ": " of at least ",
    " <= ": " of at most ",
    " > ": " above ",
    " < ": " below ",
}


class Value(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of recipes, settings, plans and manifests."""


def convert(data: object, kind: type[T], what: str) -> T:
    """Check `data` against `kind`. `what` opens any error message."""
    try:
        data = plain(data)
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, TypeError) as error:
        problem = _unknown_name(data, msgspec.inspect.type_info(kind), "") or reworded(error)
        raise UsageError(f"{what}: {problem}") from None


def plain(value: object) -> Any:
    """`value` as dicts, sequences, strings and numbers alone."""
    return msgspec.to_builtins(value, enc_hook=_as_builtin)


def digest(value: object) -> str:
    """The sha256 of a value's JSON, with sorted keys and no spaces."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def check_text(value: object, what: str) -> None:
    """Refuse a value with a string that could be neither saved nor sent."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        raise UsageError(f"{what}: {error.object!r} is not valid text. Use UTF-8.") from None


def check_name(name: str, what: str) -> None:
    """Names become folder names, so they are kept to a portable set."""
    if not NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a {what}. Use up to 100 letters, digits and _ . + -, "
            "starting with a letter, a digit or _."
        )


def check_weight(source: str, weight: float) -> None:
    if not 0 <= weight < math.inf:
        raise UsageError(
            f"the weight of source {source!r} is {weight}. Use a finite number, zero or above."
        )


def _as_builtin(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be used as a value")


def reworded(error: Exception) -> str:
    """One of msgspec's errors, in a user's words.

    >>> reworded(ValueError("Expected `object | null`, got `str` - at `$.weights`"))
    'in weights: expected a mapping such as {name: value}, not text.'
    >>> reworded(ValueError("Expected `int` >= 1"))
    'expected a whole number of at least 1.'
    """
    problem, _, where = str(error).partition(" - at `$")
    if missing := re.fullmatch("Object missing required field (.*)", problem):
        problem = f"missing {missing[1]}. Give it a value."
    elif problem.startswith("Expected "):
        problem = re.sub("`([a-z |]+)`", lambda kinds: _in_words(kinds[1]), problem)
        for written, said in _PHRASES.items():
            problem = problem.replace(written, said)
        problem += "."
    where = where.rstrip("`").removeprefix(".").replace("[...]", ".*")
    return f"in {where}: {problem}" if where else problem


def _in_words(kinds: str) -> str:
    names = [name for name in kinds.split(" | ") if name != "null"] or ["null"]
    names = [name for name in names if name != "int" or "float" not in names]
    return " or ".join(_KINDS.get(name, name) for name in names)


def _unknown_name(data: Any, kind: msgspec.inspect.Type, path: str) -> str | None:
    """Find a key or a choice that `kind` does not have, and name the right ones."""
    children: list[tuple[Any, msgspec.inspect.Type, str]] = []
    if isinstance(kind, msgspec.inspect.LiteralType) and data not in (*kind.values, None):
        return wrong_choice(path.rstrip("."), data, kind.values)
    if isinstance(kind, msgspec.inspect.UnionType):
        children = [(data, member, path) for member in kind.types]
    elif isinstance(kind, msgspec.inspect.VarTupleType) and isinstance(data, list | tuple):
        children = [(item, kind.item_type, path) for item in data]
    elif isinstance(kind, msgspec.inspect.DictType) and isinstance(data, dict):
        children = [(item, kind.value_type, f"{path}{key}.") for key, item in data.items()]
    elif isinstance(kind, msgspec.inspect.StructType) and isinstance(data, dict):
        fields = {field.name: field.type for field in kind.fields}
        for key, item in data.items():
            if key not in fields:
                return f"unknown key '{path}{key}'. {suggest(str(key), fields)}"
            children.append((item, fields[key], f"{path}{key}."))
    return next(filter(None, (_unknown_name(*child) for child in children)), None)
