"""`tokenreel.query`: SQL over a dataset's documents."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tokenreel.curate.documents import Documents
from tokenreel.curate.run import SavedRun, State
from tokenreel.curate.table import Table
from tokenreel.store.catalog import Catalog


def query(dataset: str | os.PathLike[str], sql: str, state: State | None = None) -> Any:
    """The result of DuckDB's SQL over the table `documents`, as a pyarrow Table.

        tokenreel.query("data/web", "SELECT source, sum(tokens) FROM documents GROUP BY 1")

    `state` is a loader's state, or the path of a checkpoint. It adds what that run has read.
    """
    with querying(dataset, sql, state) as (schema, batches):
        return pa.Table.from_batches(batches, schema)


@contextlib.contextmanager
def querying(
    dataset: str | os.PathLike[str], sql: str, state: State | None
) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The result of `query` as a schema and batches, for one that may not fit in memory."""
    catalog = Catalog()
    name = os.fspath(dataset)
    documents = Documents.of(catalog.open(name))
    with Table(documents, None if state is None else SavedRun(catalog, name, state)) as table:
        yield table.run(sql)
