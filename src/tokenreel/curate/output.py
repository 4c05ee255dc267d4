"""Writes selected documents as a view or as a copy. The folder appears whole, or not at all."""

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from tokenreel.arrays import Ints, bounded_parts, starts_of
from tokenreel.curate.documents import Documents
from tokenreel.errors import MismatchError
from tokenreel.store.cached import claim
from tokenreel.store.field_files import write_fields
from tokenreel.store.fields import Field, counted
from tokenreel.store.files import sync
from tokenreel.store.manifest import (
    Build,
    End,
    Manifest,
    Masking,
    Parent,
    ParentSplit,
    Shard,
    Source,
    Split,
)
from tokenreel.store.records import read_head, record_numbers
from tokenreel.store.shard import ShardWriter, write_view_shard
from tokenreel.store.writer import Writer, unit_stem
from tokenreel.values import digest

# A shard ends with the document that brings it to either of these.
SHARD_TOKENS = 100_000_000
SHARD_DOCUMENTS = 2**20
_COPIED_AT_ONCE = 2**22  # tokens


@contextlib.contextmanager
def draft_of(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`. The next attempt removes one that a kill has left."""
    draft = out.with_name(f".{out.name}.part")
    with claim(draft) as claimed:
        if not claimed:
            raise MismatchError(f"another `select` is writing {out}. Wait, or use another --out.")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def taken(out: Path) -> MismatchError:
    return MismatchError(f"{out} holds something else already. Delete it, or use another --out.")


class Output:
    """A new dataset, in a draft folder, of some of the `stored` documents."""

    def __init__(self, draft: Path, stored: Documents, copy: bool) -> None:
        self._stored = stored
        self._copy = copy
        self._writer = Writer(draft / "dataset", -1)
        self._shards: dict[str, dict[Split, list[Shard]]] = {}
        self._counts: dict[str, Counter[str]] = {}
        self._masks: dict[str, Masking] = {}
        self._fields = stored.snapshot.field_types if copy else {}
        sources = stored.snapshot.header.sources.values()
        self._paths = {name: path for source in sources for name, path in counted(source.counts)}

    @property
    def columns(self) -> list[str]:
        """The columns of the table that `add` needs."""
        origins = ["input", "line", "id"] if self._copy else []
        return ["tokenreel_start", "tokens", *origins, *self._fields]

    @property
    def sources(self) -> list[str]:
        return sorted(self._shards)

    def add(self, source: str, split: Split, batches: Iterable[Any]) -> None:
        """All of one split."""
        shards = self._shards.setdefault(source, {}).setdefault(split, [])
        for rows in _in_shards(batches):
            stem = unit_stem(split, len(shards))
            masked = self._note_masks(source, _spans(rows)[0])
            if self._copy:
                shard = self._copied(source, stem, rows, masked)
            else:
                shard = write_view_shard(self._writer.staging, stem, *_spans(rows))
            shards += self._writer.place(self._writer.staging, source, [shard])

    def publish(self, out: Path, selection: dict[str, Any], weights: dict[str, float]) -> None:
        """If `out` is a dataset already, it must be this very one."""
        manifest = self._manifest(out, selection, weights)
        snapshot = self._stored.snapshot
        has_tokenizer = self._copy and manifest.tokenizer.file
        self._writer.claim(manifest, snapshot.tokenizer_json() if has_tokenizer else None)
        self._writer.close()
        if not record_numbers(out):
            self._writer.root.rename(out)
            sync(out.parent)
        elif read_head(out).manifest != read_head(self._writer.root).manifest:
            raise taken(out)

    def _note_masks(self, source: str, starts: Ints) -> bool:
        """Whether any of these documents has a loss mask. If so, the source has masks."""
        stored = self._stored
        known = stored.snapshot.header.masked
        part_starts = starts_of([array.tokens for array in stored.arrays])
        parts = np.unique(part_starts.searchsorted(starts, "right") - 1) if known else ()
        names = {stored.parts[part].source for part in parts}
        if names.isdisjoint(known):
            return False
        maskings = [known.get(name, Masking()) for name in names]
        first = self._masks.setdefault(source, maskings[0])
        if any(masking != first for masking in maskings):  # a group drawn from unlike sources
            self._masks[source] = Masking()
        return True

    def _copied(self, source: str, stem: str, rows: Any, masked: bool) -> Shard:
        folder = self._writer.staging
        writer = ShardWriter(folder, stem, self._stored.snapshot.header.dtype, masked)
        for part in bounded_parts(rows["tokens"].to_numpy(), _COPIED_AT_ONCE):
            some = rows[part]
            starts, lengths = _spans(some)
            origins = (some[name].to_pylist() for name in ("input", "line", "id"))
            writer.add(self._stored.array.read(starts, lengths), lengths.tolist(), *origins)
            if masked:
                writer.add_mask(self._stored.array.trained(starts, lengths))
        shard = writer.finish()
        if not self._fields:
            return shard
        columns = {name: rows[name].combine_chunks() for name in self._fields}
        counts = self._counts.setdefault(source, Counter())
        for name, column in columns.items():
            key = Field(name, self._paths[name]).key
            counts[key("null")] += column.null_count
            counts[key(self._fields[name])] += len(column) - column.null_count
        return replace(shard, files=shard.files | {"fields": write_fields(folder, stem, columns)})

    def _manifest(
        self, out: Path, selection: dict[str, Any], weights: dict[str, float]
    ) -> Manifest:
        snapshot = self._stored.snapshot
        recipe = {"select": selection}
        build = Build(
            id=digest([recipe, self._shards]),
            inputs_sha256=selection["from"],
            recipe=recipe,
            recipe_sha256=digest(recipe),
            sources=tuple(self.sources),
            weights=weights,
        )
        sources = {
            name: Source(
                {split: tuple(shards) for split, shards in splits.items()},
                counts=dict(self._counts.get(name, {})),
            )
            for name, splits in self._shards.items()
        }
        manifest = replace(
            snapshot.header,
            status="complete",
            error="",
            builds=(build,),
            sources=sources,
        )
        if not self._copy:
            pinned = tuple(
                ParentSplit(source, split, shards, table.digest(shards))
                for source, split, (table, shards) in self._stored.parts
            )
            parent = Parent(os.path.relpath(snapshot.root.resolve(), out), pinned)
            manifest = replace(manifest, parent=parent)
        return manifest.with_masks(self._masks).after([End(name) for name in sources])


def _spans(rows: Any) -> tuple[Ints, Ints]:
    """Where each row's document is stored, and its length."""
    return rows["tokenreel_start"].to_numpy(), rows["tokens"].to_numpy()


def _in_shards(batches: Iterable[Any]) -> Iterator[Any]:
    """The same rows as one table for each shard, however they were batched."""
    held: list[Any] = []
    tokens = documents = 0
    for batch in batches:
        while len(batch):
            ends = tokens + np.cumsum(batch["tokens"].to_numpy())
            room = min(int(ends.searchsorted(SHARD_TOKENS)) + 1, SHARD_DOCUMENTS - documents)
            held.append(batch[:room])
            batch = batch[room:]
            documents += len(held[-1])
            tokens = int(ends[len(held[-1]) - 1])
            if tokens >= SHARD_TOKENS or documents == SHARD_DOCUMENTS:
                yield pa.Table.from_batches(held)
                held, tokens, documents = [], 0, 0
    if held:
        yield pa.Table.from_batches(held)
