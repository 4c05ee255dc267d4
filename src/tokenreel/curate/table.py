"""The table `documents`, in DuckDB. A user's SQL runs here, and only in their own process.

Nothing is copied into a database. The cheap columns are a stream, a shard at a time. Each of the
others is a function of the row, so DuckDB asks only for those that a query uses.
"""

import contextlib
import functools
import itertools
import re
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import duckdb
import numpy as np
import pyarrow as pa

from tokenreel.arrays import Ints, by_shard
from tokenreel.curate.columns import ColumnGroup, run_columns, stored_columns
from tokenreel.curate.documents import Documents, ShardDocuments
from tokenreel.curate.run import SavedRun
from tokenreel.errors import UsageError
from tokenreel.pool import usable_cores
from tokenreel.store.fields import TAKEN_NAMES
from tokenreel.values import check_text

# `documents` with some columns more, whose names start with the same word.
WHOLE_TABLE = "tokenreel_documents"

Extra = Mapping[str, Callable[[ShardDocuments], Ints]]  # further cheap columns, by name

_INTERRUPTED = re.compile("INTERRUPT Error|Query interrupted")
_ID_ADVICE = (
    " Its `id` is text. Compare that with id::VARCHAR, and read a CSV file of ids with "
    "read_csv('FILE', types={'id': 'VARCHAR'})."
)
_BATCH_ROWS = 2**16
_MOST_THREADS = 4  # each keeps a shard's columns, and the functions hold the interpreter


class Table:
    """A DuckDB connection that has the table. Use it in a `with` block."""

    def __init__(
        self,
        documents: Documents,
        run: SavedRun | None,
        extra: Extra | None = None,
        memory: str | None = None,
        spill_in: Path | None = None,
    ) -> None:
        self._failures: list[BaseException] = []  # DuckDB would give only their text
        self._names = itertools.count()
        self._threads = min(usable_cores(), _MOST_THREADS)
        self._spill = tempfile.TemporaryDirectory(prefix="tokenreel-", dir=spill_in)
        config: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": self._spill.name,
            "threads": self._threads,
        }
        self._duckdb = duckdb.connect(config=config | ({"memory_limit": memory} if memory else {}))
        self._duckdb.execute("SET enable_progress_bar = false")
        stored = documents.stored
        of_stored = list(stored_columns(stored))
        of_run = list(run_columns(documents, run)) if run else []
        if stored is documents:
            whole = self._rows(documents, of_stored + of_run, extra or {})
        else:  # a join, since a view's documents may be in any order
            taken = ", ".join(f"parent.{quoted(n)}" for group in of_stored for n in group.types)
            whole = (
                f"SELECT own.*, {taken} FROM ({self._rows(documents, of_run, extra or {})}) own "
                f"JOIN ({self._rows(stored, of_stored, {})}) parent USING (tokenreel_start)"
            )
        named = (name for group in (*of_stored, *of_run) for name in group.types)
        self.columns = list(dict.fromkeys([*TAKEN_NAMES, *named]))
        shown = ", ".join(map(quoted, self.columns))
        self._duckdb.execute(f"CREATE VIEW {WHOLE_TABLE} AS {whole}")
        self._duckdb.execute(f"CREATE VIEW documents AS SELECT {shown} FROM {WHOLE_TABLE}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._duckdb.close()
        self._spill.cleanup()

    def run(self, sql: str) -> tuple[Any, Iterator[Any]]:
        """The schema of a query's result, and its batches."""
        check_text(sql, "the query")
        with self._explained():
            if not self._duckdb.extract_statements(sql):
                raise UsageError("the query is empty. Try: SELECT * FROM documents LIMIT 5")
            if (relation := self._duckdb.sql(sql)) is None:  # a statement such as COPY
                return pa.schema([]), iter(())
            reader: Any = relation.to_arrow_reader(_BATCH_ROWS)

        def batches() -> Iterator[Any]:
            with self._explained():
                yield from reader

        return reader.schema, batches()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, pa.ArrowException, OSError, RuntimeError) as error:
            if self._failures:
                raise self._failures[0] from None
            if isinstance(error, duckdb.InterruptException) or _INTERRUPTED.match(str(error)):
                raise KeyboardInterrupt from None
            more = "" if "first_step" in self.columns else " A run's --state adds three more."
            if re.search("Conversion Error|Cannot compare", str(error)):
                more += _ID_ADVICE
            raise UsageError(
                f"{str(error).strip()}\n\nThe table `documents` has the columns "
                f"{', '.join(self.columns)}.{more}"
            ) from None

    @contextlib.contextmanager
    def _remembering_failure(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self._failures.append(error)
            raise

    def _rows(self, documents: Documents, groups: Iterable[ColumnGroup], extra: Extra) -> str:
        """The SQL for a stream of the cheap columns, with the others beside them."""

        def batches() -> Iterator[Any]:
            with self._remembering_failure():
                for shard in range(len(documents.array.shards)):
                    yield _cheap_columns(documents, documents.of_shard(shard), extra)

        stream = f"tokenreel_stream_{next(self._names)}"
        nothing = ShardDocuments(0, *[np.empty(0, np.int64)] * 4)
        self._duckdb.register(stream, _Stream(_cheap_columns(documents, nothing, extra), batches))
        selected = ["*"]
        for types, make in groups:
            column_of = _Recent(make, 2 * self._threads).column
            for name, kind in types.items():
                gather = functools.partial(_gather, documents, functools.partial(column_of, name))
                selected.append(f"{self._function(gather, kind)} AS {quoted(name)}")
        return f"SELECT {', '.join(selected)} FROM {stream}"

    def _function(self, gather: Callable[[Ints], Any], kind: Any) -> str:
        """The SQL that calls it with the numbers of rows."""
        if kind == pa.null():
            return "NULL"

        def call(rows: Any) -> Any:
            with self._remembering_failure():
                return gather(rows.to_numpy())

        name = f"tokenreel_column_{next(self._names)}"
        [returned] = self._duckdb.from_arrow(pa.table({name: pa.nulls(0, kind)})).types
        options: dict[str, Any] = {"type": "arrow", "null_handling": "special"}
        self._duckdb.create_function(name, call, [duckdb.sqltype("BIGINT")], returned, **options)
        return f"{name}(tokenreel_row)"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class _Stream:
    """Batches that DuckDB can go through as often as a query needs."""

    def __init__(self, example: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._schema = example.schema
        self._batches = batches

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__()


class _Recent:
    """A group's columns for the latest shards. Threads take turns, as the interpreter would."""

    def __init__(self, make: Callable[[int], dict[str, Any]], shards: int) -> None:
        self._made = functools.lru_cache(shards)(make)
        self._lock = threading.Lock()

    def column(self, name: str, shard: int) -> Any:
        with self._lock:
            return self._made(shard)[name]


def _cheap_columns(documents: Documents, own: ShardDocuments, extra: Extra) -> Any:
    source, split, _ = documents.parts[own.part]
    zeros = np.zeros(len(own.rows), np.int8)
    columns = {
        "source": pa.DictionaryArray.from_arrays(zeros, [source]),
        "split": pa.DictionaryArray.from_arrays(zeros, [split]),
        "number": own.numbers,
        "tokens": own.lengths,
        "tokenreel_part": np.full(len(own.rows), own.part, np.int32),
        "tokenreel_row": own.rows,
        "tokenreel_start": own.starts,
    }
    return pa.record_batch(columns | {name: make(own) for name, make in extra.items()})


def _gather(documents: Documents, column_of: Callable[[int], Any], rows: Ints) -> Any:
    starts = documents.array.document_starts
    first, last = starts.searchsorted([rows.min(), rows.max()], "right") - 1
    if first == last:
        return column_of(int(first)).take(rows - starts[first])
    shards, places, numbers = zip(*by_shard(starts, rows), strict=True)
    taken = [column_of(shard).take(own) for shard, own in zip(shards, numbers, strict=True)]
    return pa.concat_arrays(taken).take(np.argsort(np.concatenate(places)))
