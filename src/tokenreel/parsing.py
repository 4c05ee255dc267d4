"""What people type: counts, sizes, and files of YAML or JSON."""

import json
import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from tokenreel.errors import NotFoundError, UsageError

_COUNT = re.compile(r"(\d+(?:\.\d+)?(?:E\+?\d{1,2})?) ?([KMBT]?)")
_SCALES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def parse_count(count: float | str) -> int:
    """A token count such as 2048, 1e9, "500M" or "1.5T"."""
    match = _COUNT.fullmatch(re.sub(r"_|,(?=\d{3})", "", str(count)).strip().upper())
    value = Decimal(match[1]) * _SCALES[match[2]] if match else Decimal(0)
    if not 1 <= value < 2**63 or value != int(value):
        raise UsageError(f"{count!r} is not a token count. Write it like 50000, 500M or 1.5B.")
    return int(value)


def written_count(count: int) -> int | str:
    """The inverse of `parse_count`, with a suffix where that is exact and shorter.

    >>> written_count(1_500_000_000), written_count(4096)
    ('1.5B', 4096)
    """
    suffix = max((s for s, scale in _SCALES.items() if scale <= count), key=_SCALES.__getitem__)
    text = f"{Decimal(count) / _SCALES[suffix]}{suffix}"
    return text if len(text) < len(str(count)) else count


def parse_size(text: str) -> int:
    """A number of bytes such as 500MB, 1.5TB or 2GiB."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.strip().upper())):
        raise UsageError(f"{text!r} is not a size. Write it like 500MB or 1.5TB.")
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def read_mapping(path: str | os.PathLike[str]) -> dict[str, Any]:
    return parse_mapping(read_bytes(path), str(path))


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise NotFoundError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def parse_mapping(text: bytes | str, what: str) -> dict[str, Any]:
    if not isinstance(data := parse_value(text, what), dict):
        raise UsageError(f"{what}: expected lines of the form `key: value`.")
    return data


def parse_value(text: bytes | str, what: str) -> Any:
    """JSON or YAML. A repeated key is an error, since its first value would vanish."""
    try:
        try:
            return json.loads(text, object_pairs_hook=_unique)
        except (json.JSONDecodeError, UnicodeDecodeError):
            return _parse_yaml(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{what}: {error}") from None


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
        return _without_cycles(yaml.load(text, Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        unclosed = "<stream end>" in str(error.problem)
        problem = "a bracket is not closed" if unclosed else error.problem
        raise ValueError(f"line {line} is not valid YAML: {problem}.") from None
    except yaml.YAMLError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8.") from None


def _without_cycles(value: Any) -> Any:
    seen: set[int] = set()

    def check(item: Any, above: frozenset[int]) -> None:
        if id(item) in above:
            raise ValueError("a YAML alias stands inside what it names. Write the value out.")
        if isinstance(item, dict | list) and id(item) not in seen:
            seen.add(id(item))
            for inner in item.values() if isinstance(item, dict) else item:
                check(inner, above | {id(item)})

    check(value, frozenset())
    return value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice. Keep one.")
        mapping[key] = value
    return mapping
