"""Parquet and Arrow. Only the columns that are wanted are read, a few rows at a time."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenreel.builder.inputs.conversations import OPTIONAL_KEYS
from tokenreel.builder.inputs.records import Input, Record, bare, no_such_key, record_reader
from tokenreel.builder.inputs.remote import SMALL_RANGE, RemoteFile
from tokenreel.builder.inputs.signatures import HEAD_BYTES
from tokenreel.builder.inputs.streams import check_signature, open_stored
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import InputError

_BATCH_BYTES = 2**20
_MAGIC = {"parquet": b"PAR1", "arrow": b"ARROW1"}
_MOST_ROWS = 256  # in a batch, in case long rows follow short ones


def row_groups(input: Input) -> list[tuple[int, int]]:
    """Each row group's rows and uncompressed bytes."""
    footer = _footer(input)
    groups = map(footer.row_group, range(footer.num_row_groups))
    return [(group.num_rows, group.total_byte_size) for group in groups]


def read_parquet(
    input: Input, source: SourceRecipe, start: int = 0, stop: int | None = None
) -> Iterator[Record]:
    """Rows from `start` up to `stop`, counted from 0."""
    footer, sizes = _footer(input), row_groups(input)
    starts = [0, *itertools.accumulate(rows for rows, _ in sizes)]
    stop = starts[-1] if stop is None else stop
    groups = [i for i in range(len(sizes)) if max(starts[i], start) < min(starts[i + 1], stop)]
    if not groups:
        return
    with _readable(input), open_stored(input) as file:
        parquet = pq.ParquetFile(file, metadata=footer, buffer_size=_BATCH_BYTES, pre_buffer=False)
        columns = _columns(parquet.schema_arrow.names, source)
        if isinstance(file.raw, RemoteFile):
            chunks = _chunks(footer, groups, columns)
            file.raw.expect(_joined(chunks), together=len(chunks) // len(groups) + 1)
        batches = _batches(parquet, groups, columns)
        first = starts[groups[0]]
        yield from itertools.islice(_records(batches, source, first), start - first, stop - first)


def _batches(parquet: Any, groups: list[int], columns: list[str]) -> Iterator[Any]:
    """Each is sized by the one before. The footer is no guide: it counts a repeated text once."""
    for batch in parquet.iter_batches(1, groups, columns or None, use_threads=False):
        fitting = _BATCH_BYTES * batch.num_rows // (batch.nbytes + 1)
        parquet.reader.set_batch_size(max(min(fitting, 4 * batch.num_rows, _MOST_ROWS), 1))
        yield batch


def read_arrow(input: Input, source: SourceRecipe) -> Iterator[Record]:
    with _readable(input), open_stored(input) as file:
        if file.peek(6).startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            yield from _records(map(reader.get_batch, range(reader.num_record_batches)), source, 0)
            return
        file.seek(max(input.size - 8, 0))
        if file.read() != b"\xff" * 4 + bytes(4):  # a cut between batches would go unnoticed
            raise pa.ArrowInvalid("it has no end-of-stream mark")
        file.seek(0)
        yield from _records(pa.ipc.open_stream(file), source, 0)


def _records(batches: Iterable[Any], source: SourceRecipe, before: int) -> Iterator[Record]:
    record, numbers = record_reader(source), itertools.count(before + 1)
    for batch in batches:
        names = batch.schema.names
        if missing := [k for k in source.content_keys.values() if _column(k, names) not in names]:
            yield bare(next(numbers), no_such_key(source, missing[0], names, fatal=True))
            return
        batch = batch.select(_columns(names, source))
        if source.fields:
            batch = _as_written(batch, source.id_key.partition(".")[0])
        for first in range(0, batch.num_rows, 256):
            some = batch.slice(first, 256)
            for row in _examples(some, source) if source.has_examples else some.to_pylist():
                yield record(next(numbers), row)


def _examples(batch: Any, source: SourceRecipe) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    content = {
        _column(key, names) for key in (*source.content_keys.values(), *OPTIONAL_KEYS, "labels")
    }
    kept = {_column(key, names) for key in (source.id_key, *(f.path for f in source.named_fields))}

    def values(name: str) -> Any:
        column = batch[name]
        if name not in content:
            return column.to_pylist()
        if source.tokens_key and name not in kept and _is_whole_numbers(column):
            return column.to_numpy(zero_copy_only=False)  # an array for each row
        return map(_as_saved, column.to_pylist())

    return (dict(zip(names, row, strict=True)) for row in zip(*map(values, names), strict=True))


def _is_whole_numbers(column: Any) -> bool:
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return is_list and pa.types.is_integer(column.type.value_type) and not column.values.null_count


def _as_saved(value: Any) -> Any:
    """A table gives each object the keys of all the others, as nulls. This takes them out again."""
    if isinstance(value, dict):
        return {key: _as_saved(item) for key, item in value.items() if item is not None}
    return list(map(_as_saved, value)) if isinstance(value, list) else value


def _as_written(batch: Any, id_column: str) -> Any:
    """Widen each float32 by way of its digits, so that a score of 0.7 is not below 0.7."""

    def retyped(kind: Any, new: Any) -> Any:
        if pa.types.is_struct(kind):
            return pa.struct([field.with_type(retyped(field.type, new)) for field in kind])
        return new if kind == pa.float32() else kind

    def widened(name: str) -> Any:
        column = batch[name]
        digits = retyped(column.type, pa.string())
        wide = retyped(column.type, pa.float64())
        return (
            column if wide == column.type or name == id_column else column.cast(digits).cast(wide)
        )

    return pa.RecordBatch.from_arrays(list(map(widened, batch.schema.names)), batch.schema.names)


def _columns(names: list[str], source: SourceRecipe) -> list[str]:
    """Those that hold the content, the id and the fields; none, if the content's is missing."""
    needed = {_column(key, names) for key in source.content_keys.values()}
    optional = ("labels",) if source.tokens_key else OPTIONAL_KEYS if source.has_examples else ()
    keys = source.id_key, *optional, *(field.path for field in source.named_fields)
    wanted = needed | {_column(key, names) for key in keys}
    return [column for column in names if column in wanted] if needed <= set(names) else []


def _column(key: str, names: list[str]) -> str:
    return key if key in names else key.partition(".")[0]


def _chunks(footer: Any, groups: list[int], columns: list[str]) -> list[range]:
    """The bytes that hold some columns of some row groups."""
    prefixes = tuple(f"{column}." for column in columns)
    paths = (f"{footer.schema.column(leaf).path}." for leaf in range(footer.num_columns))
    leaves = [leaf for leaf, path in enumerate(paths) if path.startswith(prefixes)]
    ranges = []
    for chunk in (footer.row_group(group).column(leaf) for group in groups for leaf in leaves):
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        ranges.append(range(start, start + chunk.total_compressed_size))
    return sorted(ranges, key=lambda one: one.start)


def _joined(chunks: list[range]) -> list[range]:
    """Small neighbours make one request, if what lies between them adds under a tenth.

    >>> _joined([range(0, 50), range(55, 100), range(200, 300)])
    [range(0, 100), range(200, 300)]
    """
    joined = chunks[:1] or [range(0)]
    unwanted = 0  # bytes in the last
    for chunk in chunks[1:]:
        both = range(joined[-1].start, chunk.stop)
        unwanted += chunk.start - joined[-1].stop
        if len(both) <= SMALL_RANGE and unwanted * 10 <= len(both):
            joined[-1] = both
        else:
            joined.append(chunk)
            unwanted = 0
    return joined


@functools.lru_cache(maxsize=8)
def _footer(input: Input) -> Any:
    with _readable(input), open_stored(input) as file:
        return pq.read_metadata(file)


@contextlib.contextmanager
def _readable(input: Input) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            f"there is too little memory to read {input.name}, whose pages or batches are each "
            "held whole. Use fewer --workers, or write it again with fewer rows in each; the same "
            "command then carries on."
        ) from None
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        with open_stored(input) as file:
            if not (head := file.read(HEAD_BYTES)).startswith(_MAGIC[input.format]):
                check_signature(input.name, head)
        raise InputError(
            f"{input.name} is cut, damaged, or not {input.format.title()} ({error}). Fetch it "
            "again; the same command then carries on."
        ) from None
