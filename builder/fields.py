"""Keeps records' fields beside their documents, and sees that each field has one type."""

import datetime
import decimal
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenreel.errors import InputError
from tokenreel.store.fields import NUMBERS, Cell, Field, column_type, kind_of
from tokenreel.store.manifest import File

_PLAIN = {type(None), bool, int, str, Cell, list, dict}
_WORDS = dict.fromkeys(NUMBERS, "a number") | {
    "boolean": "true or false",
    "text": "text",
    "json": "a list or an object",
}


class FirstSeen(NamedTuple):
    """The first value of some kind in a field, among one shard's documents."""

    line: int
    input: str
    name: str
    kind: str


class ShardFields(NamedTuple):
    """A shard's file of fields, and what is in it."""

    file: File
    counts: Counter[str]  # to add to its source's
    firsts: list[FirstSeen]


def write_shard_fields(
    folder: Path,
    stem: str,
    fields: Sequence[Field],
    rows: Sequence[Sequence[Any]],
    inputs: Sequence[str],
    lines: Sequence[int],
) -> ShardFields:
    """The last three have an item for each document."""
    from tokenreel.store.field_files import as_column, write_fields

    columns = {}
    counts: Counter[str] = Counter()
    firsts = []
    for field, given in zip(fields, zip(*rows, strict=True), strict=True):
        values = [value if type(value) in _PLAIN else _plain(value) for value in given]
        kinds = list(map(kind_of, values))
        seen = Counter(kinds)
        for kind, count in seen.items():
            counts[field.key(kind)] = count
            first = kinds.index(kind)
            firsts.append(FirstSeen(lines[first], inputs[first], field.name, kind))
        columns[field.name] = as_column(values, seen.keys())
    return ShardFields(write_fields(folder, stem, columns), counts, firsts)


class FieldTypes:
    """The kinds of value that each field has had so far, in any source."""

    def __init__(self, known: Mapping[str, set[str]], note: Callable[[str], None]) -> None:
        self._seen = {
            name: dict.fromkeys(sorted(kinds), "earlier records") for name, kinds in known.items()
        }
        self._note = note

    def add(self, name: str, kind: str, place: str) -> None:
        """Refuse a value that cannot share a column with the others."""
        seen = self._seen.setdefault(name, {})
        if kind in seen:
            return
        before, after = column_type(seen.keys()), column_type({*seen, kind})
        unlike = (other for other in seen if _word(other) not in ("", _word(kind)))
        if _word(kind) and (other := next(unlike, None)):
            clash = (
                f"{place}: the field {name!r} is {_word(kind)} here, and {_word(other)} in "
                f"{seen[other]}"
            )
            if not after:
                raise InputError(
                    f"{clash}. Mend one of them, or drop the field with `--fields {name}=`."
                )
            is_first_clash = len(set(map(_word, seen)) - {""}) == 1
            if is_first_clash or after != before:
                self._note(f"{clash}, so its column is text.")
        seen[kind] = place


def _word(kind: str) -> str:
    """Empty for a missing value."""
    return _WORDS.get(kind.removeprefix("cell-"), "")


def _plain(value: Any) -> Any:
    """What Parquet and Arrow have beyond JSON. NaN is how pandas writes a missing value."""
    if isinstance(value, float | decimal.Decimal):
        return None if value != value else float(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
