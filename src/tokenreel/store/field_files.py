"""A shard's fields as a Parquet file: one column for each, and one row for each document."""

import json
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenreel.arrays import starts_of
from tokenreel.errors import DataError
from tokenreel.store.fields import NULL_CELL
from tokenreel.store.files import REPAIR, write_file
from tokenreel.store.manifest import File
from tokenreel.store.opener import ShardFiles

TYPES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "huge": pa.decimal128(38),
    "float": pa.float64(),
    "text": pa.large_string(),
    "json": pa.large_string(),
}


def as_column(values: Sequence[Any], kinds: Set[str]) -> Any:
    """Unless they are all numbers or all booleans, they are stored as text.

    It is put together from buffers, since `pa.array` would take half a second to import pandas.
    """
    kinds = kinds - {"null"}
    data: list[Any]
    if kinds == {"boolean"}:
        kind, data = "boolean", [np.packbits(list(map(bool, values)), bitorder="little")]
    elif kinds and kinds <= {"integer", "float"}:
        kind = "float" if "float" in kinds else "integer"
        data = [np.array([value or 0 for value in values], "f8" if kind == "float" else "i8")]
    else:
        texts = [_as_text(value).encode(errors="replace") for value in values]
        kind, data = "text", [starts_of(list(map(len, texts))), b"".join(texts)]
    present = np.packbits([value is not None for value in values], bitorder="little")
    return pa.Array.from_buffers(
        TYPES[kind], len(values), list(map(pa.py_buffer, [present, *data]))
    )


def write_fields(folder: Path, stem: str, columns: Mapping[str, Any]) -> File:
    stream = pa.BufferOutputStream()
    table = pa.Table.from_arrays(list(columns.values()), list(columns))
    pq.write_table(table, stream, compression="zstd", store_schema=False)
    return write_file(folder, stem, "fields", stream.getvalue().to_pybytes())


def read_fields(shard: ShardFiles, types: Mapping[str, str], documents: int) -> dict[str, Any]:
    """A column of each of these types. It is null where the shard lacks it."""
    columns = {name: pa.nulls(documents, TYPES[kind]) for name, kind in types.items()}
    if file := shard.open("fields"):
        try:
            table = pq.ParquetFile(pa.BufferReader(file.read())).read(use_threads=False)
            if len(table) != documents:
                raise pa.ArrowInvalid("it does not have a row for each document")
            for name in types.keys() & table.column_names:
                columns[name] = _as_type(table[name].combine_chunks(), types[name])
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{file.path} is wrong: {error}. {REPAIR}") from None
    return columns


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_type(column: Any, kind: str) -> Any:
    import pyarrow.compute as pc  # a builder does without it

    if kind == "null":
        return pa.nulls(len(column))
    if column.type in (pa.string(), pa.large_string()) and kind not in ("text", "json"):
        column = pc.utf8_ltrim(pc.utf8_trim_whitespace(column), "+")
        column = pc.if_else(pc.match_substring_regex(column, NULL_CELL), None, column)
    return column.cast(TYPES[kind], safe=kind != "float")
