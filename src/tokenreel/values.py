"""Immutable values, validated once at the edge: from arguments, YAML, JSON or the wire."""

import difflib
import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokenreel.errors import NotFoundError, UsageError

T = TypeVar("T")

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,99}")
_COUNT = re.compile(r"(\d+(?:\.\d+)?(?:E\+?\d{1,2})?) ?([KMBT]?)")
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SCALES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


class Value(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of recipes, settings, plans and manifests."""


def convert(data: object, kind: type[T], what: str) -> T:
    """Check `data` against `kind`. `what` opens any error message."""
    try:
        data = plain(data)
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, TypeError) as error:
        problem = _unknown_key(data, msgspec.inspect.type_info(kind), "") or _reworded(error)
        raise UsageError(f"{what}: {problem}") from None


def plain(value: object) -> Any:
    """`value` as dicts, sequences, strings and numbers alone."""
    return msgspec.to_builtins(value, enc_hook=_as_builtin)


def digest(value: object) -> str:
    """The sha256 of a value's JSON, with sorted keys and no spaces."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of an error message about an unknown name."""
    names = sorted(known)
    near = difflib.get_close_matches(word.lower(), names, n=1)
    if near:
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {listed(names, most=30)}." if names else "There are none."


def listed(items: Iterable[str], most: int = 8) -> str:
    names = list(items)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def printable(text: str) -> str:
    """Text from a corpus or a file name, with no control character left for a terminal to obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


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


def parse_count(count: float | str) -> int:
    """A token count such as 2048, 1e9, "500M" or "1.5T"."""
    match = _COUNT.fullmatch(re.sub(r"_|,(?=\d{3})", "", str(count)).strip().upper())
    value = Decimal(match[1]) * _SCALES[match[2]] if match else Decimal(0)
    if not 1 <= value < 2**63 or value != int(value):
        raise UsageError(f"{count!r} is not a token count. Write it like 50000, 500M or 1.5B.")
    return int(value)


def size(count: float) -> str:
    """A number of bytes, for people."""
    scale, unit = next(((s, u) for u, s in reversed(_SCALES.items()) if count >= s), (1, ""))
    return f"{count / scale:,.1f} {unit.replace('B', 'G')}B" if unit else f"{count:.0f} bytes"


def parse_size(text: str) -> int:
    """A number of bytes such as 500MB, 1.5TB or 2GiB."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.strip().upper())):
        raise UsageError(f"{text!r} is not a size. Write it like 500MB or 1.5TB.")
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def read_mapping(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return parse_mapping(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise NotFoundError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def parse_mapping(text: bytes | str, what: str) -> dict[str, Any]:
    """JSON or YAML. A repeated key is an error, since its first value would vanish."""
    try:
        try:
            data = json.loads(text, object_pairs_hook=_unique)
        except (json.JSONDecodeError, UnicodeDecodeError):
            data = _parse_yaml(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{what}: {error}") from None
    if not isinstance(data, dict):
        raise UsageError(f"{what}: expected lines of the form `key: value`.")
    return data


def _parse_yaml(text: bytes | str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            scalars = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            _unique([(key.value, None) for key in scalars])
            for key in scalars:  # a source may be called 2024, or no
                if key.value != "<<":
                    key.tag = "tag:yaml.org,2002:str"
            return super().construct_mapping(node, deep)

    # YAML 1.1 reads 1e-3 as a string.
    exponent = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+.0123456789"))
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice. Keep one.")
        mapping[key] = value
    return mapping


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


def _reworded(error: Exception) -> str:
    problem, _, where = str(error).partition(" - at `$.")
    problem = problem.replace("Object missing required field", "missing")
    where = where.rstrip("`").replace("[...]", ".*")
    return f"in {where}: {problem}" if where else problem


def _unknown_key(data: Any, kind: msgspec.inspect.Type, path: str) -> str | None:
    """Find a key that `kind` does not have, and suggest the near one."""
    children: list[tuple[Any, msgspec.inspect.Type, str]] = []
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
    return next(filter(None, (_unknown_key(*child) for child in children)), None)
