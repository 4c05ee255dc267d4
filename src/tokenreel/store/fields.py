"""Documents' fields: which ones a dataset has, and the type of each one's column.

A source's `counts` say how many of its documents have each kind of value in each field. That adds
no key to the manifest, so release 0.1 still reads it. docs/format.md specifies the counts.
"""

import re
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from tokenreel.store.manifest import Source

# The other columns of the table `documents`.
TAKEN_NAMES = ("source", "split", "number", "id", "input", "line", "tokens")
TAKEN_NAMES_WITH_STATE = ("tokens_read", "first_step", "quarantined")

NUMBERS = ("integer", "huge", "float")  # each holds those before it
_KEY = re.compile(r"field:([\w-]+):([^=]+)=(.+)", re.DOTALL)
_KINDS = {bool: "boolean", float: "float", str: "text", list: "json", dict: "json"}
_LOOKS = {  # of a cell, which is text too
    "integer": r"[-+]?(0|[1-9][0-9]{0,17})",
    "huge": r"[-+]?[1-9][0-9]{0,37}",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?(inf|Inf)",
    "boolean": r"true|false|True|False|TRUE|FALSE",
    "null": r"NA|N/A|n/a|#N/A|NaN|nan|null|NULL|None|",
}
NULL_CELL = f"^({_LOOKS['null']})$"
_CELL = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _LOOKS.items()))


class Cell(str):
    """A value from CSV. It is a number if its whole column is, and otherwise text as written."""


class Field(NamedTuple):
    """A column, and where its values are in a record."""

    name: str
    path: str

    def key(self, kind: str) -> str:
        """Under which a source counts its values of a kind."""
        return f"field:{kind}:{self.name}={self.path}"


def kind_of(value: Any) -> str:
    """Of None, a bool, a number, a string, a list or a dict.

    >>> [kind_of(value) for value in (None, 3, 2**63, 3.5, "3", Cell("3"), Cell("007"), [3])]
    ['null', 'integer', 'huge', 'float', 'text', 'cell-integer', 'text', 'json']
    """
    if type(value) is int:
        return "integer" if abs(value) < 2**63 else "huge" if abs(value) < 10**38 else "text"
    if type(value) is Cell:
        look = _CELL.fullmatch(value.strip())
        return f"cell-{look.lastgroup}" if look else "text"
    return _KINDS.get(type(value), "null")


def column_type(kinds: Set[str]) -> str | None:
    """The type that holds values of all these kinds, or None if they clash.

    >>> column_type({"integer", "float", "null"}), column_type({"integer", "text"})
    ('float', None)
    >>> column_type({"cell-integer", "cell-null"}), column_type({"cell-integer", "text"})
    ('integer', 'text')
    """
    firm = {kind for kind in kinds if not kind.startswith("cell-")} - {"null"}
    every = {kind.removeprefix("cell-") for kind in kinds} - {"null"}
    if every and every <= set(NUMBERS):
        return max(every, key=NUMBERS.index)
    if len(every) <= 1:
        return every.pop() if every else "null"
    return "text" if firm <= {"text"} else None


def counted(counts: Mapping[str, int]) -> dict[Field, dict[str, int]]:
    """The fields in a source's counts, with how many values of each kind."""
    found: dict[Field, dict[str, int]] = {}
    for key, count in counts.items():
        if match := _KEY.fullmatch(key):
            found.setdefault(Field(match[2], match[3]), {})[match[1]] = count
    return found


def without_fields(counts: Mapping[str, int]) -> dict[str, int]:
    return {key: count for key, count in counts.items() if not _KEY.fullmatch(key)}


def kinds_by_name(sources: Iterable[Source]) -> dict[str, set[str]]:
    """Sources share a column by its name."""
    kinds: dict[str, set[str]] = {}
    for source in sources:
        for field, counts in counted(source.counts).items():
            kinds.setdefault(field.name, set()).update(counts)
    return dict(sorted(kinds.items()))
