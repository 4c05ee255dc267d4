"""`tokenreel.select`: a new dataset of some of another's documents."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from tokenreel.arrays import NONE
from tokenreel.curate.criteria import Criteria
from tokenreel.curate.documents import Documents
from tokenreel.curate.groups import source_name
from tokenreel.curate.output import Output, draft_of, taken
from tokenreel.curate.run import SavedRun, State
from tokenreel.curate.selection import Kept, Selection
from tokenreel.curate.table import Table
from tokenreel.errors import BuildError, MismatchError, NotFoundError, require
from tokenreel.store.catalog import Catalog
from tokenreel.store.finding import Found, find_documents
from tokenreel.store.lists import as_wanted, read_list
from tokenreel.store.manifest import SPLITS, Split
from tokenreel.store.origins import Wanted
from tokenreel.store.records import read_head, record_numbers
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.plan.pins import require_boundaries
from tokenreel.stream.settings import MAX_SOURCES
from tokenreel.values import check_text, convert, digest, plain
from tokenreel.wording import listed

_MEMORY = "384MB"  # DuckDB's. Beyond it, sorts and joins use the disk.


def select(
    dataset: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    where: str | None = None,
    exclude_ids: str | os.PathLike[str] | Iterable[str | int] | None = None,
    fraction: float | None = None,
    group_by: str | None = None,
    order_by: str | None = None,
    shuffle: bool = False,
    seed: int = 0,
    state: State | None = None,
    copy: bool = False,
) -> Selection:
    """Make the dataset `out`, as a view that holds no tokens, or with `copy`, as one that does.

        tokenreel.select("data/web", where="score > 3", out="data/good")

    `where`, `group_by` and `order_by` are SQL over the table of `query`. `exclude_ids` is the path
    of a file, or the ids themselves. docs/curating.md describes every argument.
    """
    given = {
        "where": where,
        "fraction": fraction,
        "group_by": group_by,
        "order_by": order_by,
        "shuffle": shuffle,
        "seed": seed,
        "copy": copy,
    }
    criteria = convert(given, Criteria, "select")
    check_text(criteria, "select")
    catalog = Catalog()
    snapshot = catalog.open(os.fspath(dataset))
    documents = _finished_documents(snapshot)
    run = None if state is None else SavedRun(catalog, os.fspath(dataset), state)
    wanted = _listed(exclude_ids)
    record = _record(snapshot, criteria, wanted, run)
    target = _target(out, snapshot, record)
    found = find_documents(documents.array, wanted) if wanted else Found(NONE, NONE)
    extra = criteria.extra_columns(documents, np.unique(found.documents))
    tally = _Tally(documents)
    try:
        with draft_of(target) as draft, Table(documents, run, extra, _MEMORY, draft) as table:
            output = Output(draft, documents.stored, criteria.copy)
            columns = [*output.columns, *(["tokens_read"] if run else [])]
            _, batches = table.run(criteria.sql(columns, bool(run)))
            groups = _write(output, documents, map(tally.add, batches), bool(criteria.group_by))
            if not output.sources:
                raise NotFoundError(
                    f"none of the {documents.array.documents:,} documents is selected, so nothing "
                    "was made. Try the condition with `tokenreel query`."
                )
            weights = {} if groups else snapshot.info.weights
            output.publish(
                target, record, {n: w for n, w in weights.items() if n in output.sources}
            )
    except OSError as error:
        raise BuildError(
            f"cannot write {out}: {error.strerror or error}. Put that right."
        ) from None
    info = Snapshot.open(target).info
    warnings = _warnings(info.sources, [] if groups else [p.source for p in documents.parts])
    if wanted and not len(found.names):
        warnings.append("no listed id was found, so nothing is excluded. Is it the right list?")
    return Selection(
        path=os.fspath(out),
        info=info,
        kept=tally.kept(),
        groups=groups,
        ids_listed=len(wanted),
        ids_not_found=len(wanted) - len(np.unique(found.names)),
        quarantined=len(run.bound.quarantine) if run else None,
        repeated_tokens=tally.repeated_tokens if run else None,
        warnings=warnings,
    )


def _listed(ids: str | os.PathLike[str] | Iterable[str | int] | None) -> list[Wanted]:
    if isinstance(ids, str | os.PathLike):
        return read_list(ids)
    return [] if ids is None else list(dict.fromkeys(map(as_wanted, ids)))


def _finished_documents(snapshot: Snapshot) -> Documents:
    require_boundaries(snapshot, "select")
    if not (build := snapshot.header.finished_build):
        raise MismatchError(
            f"{snapshot.root.name!r} is unfinished ({snapshot.header.status}). Finish its build, "
            "and then select from it."
        )
    return Documents.of(snapshot, build)


def _record(
    snapshot: Snapshot, criteria: Criteria, wanted: list[Wanted], run: SavedRun | None
) -> dict[str, Any]:
    """How a dataset was made, for its manifest."""
    before = snapshot.header.selection
    facts = {
        "from": snapshot.info.fingerprint,
        "after": before,
        "exclude_ids": wanted and {"count": len(wanted), "sha256": digest(wanted)},
        "state": run and {"step": run.step, "sha256": run.sha256},
        "ordered": bool(criteria.order_by or (before.get("ordered") and not criteria.shuffle)),
    }
    return dict(plain(criteria)) | {key: fact for key, fact in facts.items() if fact}


def _target(out: str | os.PathLike[str], snapshot: Snapshot, record: dict[str, Any]) -> Path:
    require(
        "://" not in os.fspath(out), "select writes a folder. Then copy it with `tokenreel push`."
    )
    require(
        record.get("copy") or not snapshot.elsewhere,
        "a view needs its parent on a disk. Pull the dataset first, or use --copy.",
    )
    target = Path(os.path.realpath(os.path.expanduser(out)))
    for read in filter(None, [snapshot, snapshot.parent]):
        require(
            not target.is_relative_to(read.root.resolve()),
            f"{out} is, or is inside, the dataset {read.root}, which is never written to. Use "
            "another --out.",
        )
    if record_numbers(target):
        if read_head(target).manifest.selection != record:
            raise taken(target)
    elif target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise taken(target)
    return target


class _Destination(NamedTuple):
    value: str | None  # a source's name, or a group's value
    split: Split


def _write(
    output: Output, documents: Documents, batches: Iterable[Any], grouped: bool
) -> dict[str, str | None]:
    """Gives the value that each source stands for, if they are `grouped`."""
    groups: dict[str, str | None] = {}
    pieces = _by_destination(documents, batches, grouped)
    for (value, split), own in itertools.groupby(pieces, key=lambda piece: piece[0]):
        name = source_name(value)
        require(
            groups.setdefault(name, value) == value,
            f"the values {groups[name]!r} and {value!r} would both be the source {name}. Change "
            "one with SQL.",
        )
        require(
            len(groups) <= MAX_SOURCES,
            f"there are over {MAX_SOURCES:,} groups, which no run can read. Group by fewer values.",
        )
        output.add(name, split, (batch for _, batch in own))
    return groups if grouped else {}


def _by_destination(
    documents: Documents, batches: Iterable[Any], grouped: bool
) -> Iterator[tuple[_Destination, Any]]:
    """Cut batches wherever the new source or the split changes."""
    splits = np.array([SPLITS.index(part.split) for part in documents.parts])
    for batch in filter(len, batches):
        parts = batch["tokenreel_part"].to_numpy()
        values = batch["tokenreel_group"] if grouped else batch["tokenreel_part"]
        changes = np.flatnonzero(np.diff(splits[parts])) + 1
        stops = np.union1d(pc.run_end_encode(values).run_ends.to_numpy(), changes)
        for start, stop in itertools.pairwise([0, *stops.tolist()]):
            source, split, _ = documents.parts[parts[start]]
            yield (
                _Destination(values[start].as_py() if grouped else source, split),
                batch[start:stop],
            )


class _Tally:
    """Counts what is kept of each part."""

    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self._counts = np.zeros((2, len(documents.parts)), np.int64)  # documents, and tokens
        self.repeated_tokens = 0

    def add(self, batch: Any) -> Any:
        parts, tokens = (batch[name].to_numpy() for name in ("tokenreel_part", "tokens"))
        np.add.at(self._counts[0], parts, 1)
        np.add.at(self._counts[1], parts, tokens)
        if "tokens_read" in batch.schema.names:
            self.repeated_tokens += int(np.minimum(batch["tokens_read"].to_numpy(), tokens).sum())
        return batch

    def kept(self) -> dict[str, dict[str, Kept]]:
        kept: dict[str, dict[str, Kept]] = {}
        each = self._documents.parts, self._documents.arrays, self._counts.T.tolist()
        for part, array, (documents, tokens) in zip(*each, strict=True):
            counts = Kept(documents, tokens, array.documents, array.tokens)
            kept.setdefault(part.source, {})[part.split] = counts
        return kept


def _warnings(made: dict[str, dict[str, Any]], expected: Iterable[str]) -> list[str]:
    warnings = []
    if gone := sorted(set(expected) - made.keys()):
        warnings.append(f"nothing is kept of {listed(gone)}, which the new dataset does not have.")
    if untrainable := [name for name, splits in made.items() if "train" not in splits]:
        warnings.append(
            f"no training documents are kept of {listed(untrainable)}. Leave that out of a run, "
            "with `sources` or `weights`."
        )
    return warnings
