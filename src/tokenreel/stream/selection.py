"""Chooses one rank's rows for a run of steps, and finds their spans. It reads no tokens."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokenreel.arrays import Ints, groups, ranges, starts_of
from tokenreel.errors import NotFoundError, UsageError
from tokenreel.order.keys import as_keys, derive, root_key
from tokenreel.order.permutation import permute
from tokenreel.store.array import TokenArray, concatenate
from tokenreel.store.catalog import Catalog
from tokenreel.stream.layouts.base import Indexed, Spans
from tokenreel.stream.plan.orderings import ordering_of
from tokenreel.stream.plan.pins import find_pinned, index_together, too_small
from tokenreel.stream.plan.plan import DocumentRef, Plan
from tokenreel.stream.plan.quarantine import Quarantine, no_document
from tokenreel.wording import suggest

WorldSize = Annotated[int, msgspec.Meta(ge=1, lt=2**32)]


class Share(NamedTuple):
    """Of a step's n rows, rank r of W takes [n * r // W, n * (r + 1) // W)."""

    rank: int = 0
    world_size: int = 1

    def check(self, batch_size: int) -> None:
        rank, world_size = self
        if not 0 <= rank < world_size:
            raise UsageError(
                f"rank {rank} of world_size {world_size} does not exist. Ranks count from 0."
            )
        if spare := batch_size % world_size:
            raise UsageError(
                f"{world_size} ranks cannot share a global_batch_size of {batch_size} equally. "
                f"Use a multiple of {world_size}, such as {batch_size - spare + world_size}."
            )

    def micro_batch(self, batch_size: int, asked: int | None) -> int:
        """The rows in one of this rank's batches: `asked`, or else all of its part of a step."""
        self.check(batch_size)
        rows = batch_size // self.world_size
        if asked and rows % asked:
            raise UsageError(
                f"each rank has {rows} rows a step, which micro_batch_size={asked} does not "
                f"divide. Use a divisor of {rows}."
            )
        return asked or rows


def rank_of(row: int, rows: int, world_size: int) -> int:
    """The rank that takes one of a step's rows."""
    return ((row + 1) * world_size - 1) // rows


class Selection(NamedTuple):
    step_rows: Ints  # how many of the rows below each step has
    sources: Ints
    ids: Ints
    spans: Spans  # in `Selector.array`
    crops: Ints

    @property
    def lengths(self) -> Ints:
        return np.diff(starts_of(self.spans.lengths)[starts_of(self.spans.counts)])


class Selector:
    """A plan, checked against its data. `plan` is brought up to date if it follows a build."""

    def __init__(self, catalog: Catalog, dataset: str, plan: Plan) -> None:
        names = {pin.dataset for pin in plan.pins}
        self.catalog, self.dataset, self.given_plan = catalog, dataset, plan
        self.snapshots = {name: catalog.open(name or dataset) for name in names}
        index_together(self.snapshots, plan.pins, plan.settings)
        pins, arrays, self._layouts = zip(
            *(find_pinned(self.snapshots[pin.dataset], pin, plan.settings) for pin in plan.pins),
            strict=True,
        )
        for pin in pins:
            if not pin.rows and not pin.build:
                raise too_small(pin, plan.settings)
        self.plan = replace(plan, pins=pins)
        self.ordering = ordering_of(self.plan)
        self.arrays: Sequence[TokenArray] = arrays
        self.array = concatenate(arrays)
        self.document_bases = starts_of([array.documents for array in arrays])
        self._token_bases = starts_of([array.tokens for array in arrays])
        self.quarantine = Quarantine(self.ordering, self.document_bases)

    def with_plan(self, plan: Plan) -> "Selector":
        return Selector(self.catalog, self.dataset, plan)

    def source_of(self, document: DocumentRef) -> int:
        """The index of a document's source, once it is known to exist."""
        if document.source not in (names := self.plan.names):
            hint = suggest(document.source, names)
            raise NotFoundError(f"this run has no source {document.source!r}. {hint}")
        source = names.index(document.source)
        if document.number >= (count := self.arrays[source].documents):
            raise no_document(document, count)
        return source

    def prepare(self) -> int:
        """Check that the layout's indexes are whole and in the cache. Gives their number."""
        return sum(layout.prepare() for layout in self._layouts if isinstance(layout, Indexed))

    def select(self, seed: int, steps: range, share: Share) -> Selection:
        return self.at(seed, *self.positions(seed, steps, share))

    def positions(self, seed: int, steps: range, share: Share) -> tuple[Ints, Ints]:
        """How many rows each step has, and their positions in the global order."""
        if self.plan.settings.bucket_steps:
            return self._bucketed(seed, steps, share)
        return _shared(*self.ordering.timeline.spans(steps), share)

    def rows_with(self, source: int, document: int) -> Ints:
        """The ids of the rows that have any of a document's tokens."""
        ids: Ints = self._layouts[source].rows_with(document)
        return ids

    def at(self, seed: int, step_rows: Ints, positions: Ints) -> Selection:
        sources, ids = self.ordering.rows(seed, positions)
        spans, crops = self._cut(sources, ids), np.zeros_like(ids)
        if most := self.plan.settings.crop:
            epochs, _ = self.ordering.timeline.epochs.places(positions)
            keys = derive(derive(self.ordering.source_keys(seed, "crop")[sources], epochs), ids)
            choices = np.clip(spans.lengths - 2, 0, most) + 1  # one pair is always left
            crops = (keys % as_keys(choices)).astype(np.int64)
            spans = Spans(spans.counts, spans.starts + crops, spans.lengths - crops)
        return Selection(step_rows, sources, ids, spans, crops)

    def _cut(self, sources: Ints, ids: Ints) -> Spans:
        if len(self._layouts) == 1 or not len(ids):
            spans: Spans = self._layouts[0].cut(ids)
            return spans
        found = []
        for source, where in groups(sources):
            counts, starts, lengths = self._layouts[source].cut(ids[where])
            found.append([np.repeat(where, counts), self._token_bases[source] + starts, lengths])
        pieces = np.concatenate(found, axis=1)
        owners, starts, lengths = pieces[:, np.argsort(pieces[0], kind="stable")]
        return Spans(np.bincount(owners, minlength=len(ids)), starts, lengths)

    def _bucketed(self, seed: int, steps: range, share: Share) -> tuple[Ints, Ints]:
        """Sort each group's rows by length, cut them into steps, and permute the full steps."""
        timeline, size = self.ordering.timeline, self.plan.settings.bucket_steps
        step_rows, chosen = [], []
        step = steps.start
        while step < steps.stop:
            group = timeline.group(step, size, self.ordering.phase_steps)
            extent, batch_size = timeline.extent(group), timeline.batch_size(step)
            positions = np.arange(extent.start, extent.stop)
            lengths = self.at(seed, positions, positions).lengths
            by_length = positions[np.argsort(lengths, kind="stable")]

            slots = np.arange(step, min(group.stop, steps.stop)) - group.start
            full = len(positions) // batch_size
            key = derive(root_key(seed, "bucket"), group.start)
            slots[slots < full] = permute(slots[slots < full], max(full, 1), key)
            starts = slots * batch_size
            sizes = np.minimum(len(positions) - starts, batch_size)
            counts, places = _shared(starts, sizes, share)
            step_rows.append(counts)
            chosen.append(by_length[places])
            step = group.stop
        return np.concatenate(step_rows), np.concatenate(chosen)


def _shared(starts: Ints, sizes: Ints, share: Share) -> tuple[Ints, Ints]:
    """A rank's part of each step: how many rows, and where they all are."""
    first, stop = (sizes * rank // share.world_size for rank in (share.rank, share.rank + 1))
    return stop - first, ranges(starts + first, stop - first)[1]
