"""The columns of the table `documents`, as Arrow arrays for one shard at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenreel.curate.documents import Documents
from tokenreel.curate.run import SavedRun
from tokenreel.store.field_files import TYPES, read_fields
from tokenreel.store.opener import ShardFiles
from tokenreel.stream.inspect.reads import NEVER


class ColumnGroup(NamedTuple):
    """Columns that take work to make, and are made together."""

    types: dict[str, Any]  # by name
    make: Callable[[int], dict[str, Any]]  # for a shard


def stored_columns(stored: Documents) -> Iterator[ColumnGroup]:
    """The columns that a view takes from its parent."""
    shards = stored.array.shards
    types = {"id": pa.string(), "input": pa.string(), "line": pa.int64()}
    yield ColumnGroup(types, lambda shard: _origins(shards[shard]))
    fields = stored.snapshot.field_types
    counts = np.diff(stored.array.document_starts)
    yield ColumnGroup(
        {name: TYPES[kind] for name, kind in fields.items()},
        lambda shard: read_fields(shards[shard], fields, int(counts[shard])),
    )


def run_columns(documents: Documents, run: SavedRun) -> Iterator[ColumnGroup]:
    types = {"tokens_read": pa.int64(), "first_step": pa.int64()}
    yield ColumnGroup(types, functools.partial(_reads, documents, run))
    yield ColumnGroup({"quarantined": pa.bool_()}, functools.partial(_quarantined, documents, run))


def _origins(shard: ShardFiles) -> dict[str, Any]:
    origins = shard.origins()
    runs = origins.runs()
    ids = [name for run in runs for name in run.ids or [None] * len(run.lines)]
    run_of = np.repeat(np.arange(len(runs)), [len(run.lines) for run in runs])
    return {
        "id": pa.array(ids, pa.string()),
        "input": pa.array([run.input for run in runs], pa.large_string()).take(run_of),
        "line": pa.array(np.concatenate([run.lines for run in runs]) + origins.line_offset),
    }


def _reads(documents: Documents, run: SavedRun, shard: int) -> dict[str, Any]:
    own = documents.of_shard(shard)
    tokens, first_steps = run.reads(documents.parts[own.part], own.numbers)
    return {
        "tokens_read": pa.array(tokens),
        "first_step": pa.array(first_steps, mask=first_steps == NEVER),
    }


def _quarantined(documents: Documents, run: SavedRun, shard: int) -> dict[str, Any]:
    own = documents.of_shard(shard)
    return {"quarantined": pa.array(run.quarantined(documents.parts[own.part], own.numbers))}
