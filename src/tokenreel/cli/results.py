"""Shows or saves the result of a query. Text from the data stays text, wherever it is opened."""

import codecs
import csv
import decimal
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tokenreel.cli.output import Cell, table
from tokenreel.errors import UsageError, require
from tokenreel.store.files import replacing
from tokenreel.wording import printable

_MOST_SHOWN = 1000  # rows
_FORMULA = re.compile(r"(?!-[0-9]+\Z)[-=+@\t\r]")  # an id such as -3 is none


def show_table(schema: Any, batches: Iterable[Any]) -> None:
    rows = list(itertools.islice(_rows(batches), _MOST_SHOWN + 1))
    cells = [list(map(_cell, row)) for row in rows[:_MOST_SHOWN]]
    print(table([str(_cell(name)) for name in schema.names], cells, digits=10))
    if len(rows) > _MOST_SHOWN:
        print(f"\nThese are the first {_MOST_SHOWN:,} rows. For all, use --json or --out.")


def write_json(file: BinaryIO, schema: Any, batches: Iterable[Any]) -> None:
    file.write(b"[")
    for number, record in enumerate(_as_json(schema, batches)):
        file.write(b",\n" if number else b"\n")
        file.write(record)
    file.write(b"\n]\n")


def _write_json_lines(file: BinaryIO, schema: Any, batches: Iterable[Any]) -> None:
    file.writelines(record + b"\n" for record in _as_json(schema, batches))


def _write_csv(file: BinaryIO, schema: Any, batches: Iterable[Any]) -> None:
    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and _FORMULA.match(value)
        return f"'{value}" if is_formula else value

    rows = itertools.chain([schema.names], _rows(batches))
    csv.writer(codecs.getwriter("utf-8")(file)).writerows(map(inert, row) for row in rows)


def _write_parquet(file: BinaryIO, schema: Any, batches: Iterable[Any]) -> None:
    import pyarrow.parquet as pq

    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(batch)


_WRITERS = {
    ".parquet": _write_parquet,
    ".csv": _write_csv,
    ".json": write_json,
    ".jsonl": _write_json_lines,
}


def check_suffix(path: Path) -> None:
    require(
        path.suffix.lower() in _WRITERS,
        f"cannot tell a format from the name {path}. End it in one of {', '.join(_WRITERS)}.",
    )


def save(path: Path, schema: Any, batches: Iterable[Any]) -> None:
    """The file appears whole, or stays as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        _WRITERS[path.suffix.lower()](file, schema, batches)


def _rows(batches: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        try:
            columns = [column.to_pylist() for column in batch.columns]
        except (OverflowError, ValueError) as error:
            raise UsageError(f"a value cannot be shown ({error}). Cast it to VARCHAR.") from None
        yield from zip(*(map(_plain, column) for column in columns), strict=True)


def _plain(value: Any) -> Any:
    """As JSON can hold it. DuckDB gives a sum of integers as a decimal."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, decimal.Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value if isinstance(value, str | int | None) else str(value)


def _as_json(schema: Any, batches: Iterable[Any]) -> Iterator[bytes]:
    names = schema.names
    require(len(set(names)) == len(names), "two columns have one name. Rename one with AS.")
    return (json.dumps(dict(zip(names, row, strict=True))).encode() for row in _rows(batches))


def _cell(value: Any) -> Cell:
    if isinstance(value, bool | list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return printable(value).replace("\n", "\\n") if isinstance(value, str) else value
