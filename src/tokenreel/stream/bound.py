"""A plan, checked against its data. Every stream and question with that plan shares the result."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tokenreel.arrays import Ints, starts_of
from tokenreel.errors import NotFoundError, TokenreelError, require
from tokenreel.memo import Memo
from tokenreel.store.array import TokenArray, concatenate
from tokenreel.store.catalog import Catalog
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.layouts.base import Layout
from tokenreel.stream.plan.conversations import cuts_in
from tokenreel.stream.plan.homes import find_homes
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.orderings import ordering_of
from tokenreel.stream.plan.pins import Pinned, check_pinned, find_pinned, index_together, too_small
from tokenreel.stream.plan.plan import DocumentRef, Pin, Plan
from tokenreel.stream.plan.quarantine import Quarantine, no_document
from tokenreel.stream.settings import Settings
from tokenreel.wording import suggest

_PLAIN_PLAN_ENTRIES = 20_000  # what the smallest plan counts as
_EMPTY_ARRAY_ITEMS = 100  # likewise, for a remembered array


@dataclass(frozen=True, eq=False)
class BoundPlan:
    """A plan with the shards that it pins, and the order of their rows.

    `array` is all the sources end to end, so tokens and documents have numbers across the run.
    """

    catalog: Catalog
    homes: Mapping[str, str]  # for each dataset that the pins name, its name in the catalog
    snapshots: Mapping[str, Snapshot]  # under the same keys; "" is the run's own dataset
    plan: Plan  # with growing pins brought up to date
    ordering: Ordering
    sources: Sequence[Pinned]  # one for each pin
    array: TokenArray
    layout: Layout  # of `array`
    shard_bases: Ints  # (sources + 1,) where each starts in `array`
    document_bases: Ints  # (sources + 1,)
    quarantine: Quarantine
    shared: Memo[Ints]  # what ranks would each work out over whole steps, such as a sorted group

    @property
    def settings(self) -> Settings:
        return self.plan.settings

    def is_current(self) -> bool:
        """Whether each of its datasets is still as it was bound."""
        try:
            return all(self.open(name) is seen for name, seen in self.snapshots.items())
        except TokenreelError:
            return False

    def open(self, dataset: str = "") -> Snapshot:
        """A dataset as it is now, by the name that a pin would give it."""
        return self.catalog.open(self.homes.get(dataset, dataset))

    def remembered(self, key: Hashable, make: Callable[[], Ints]) -> Ints:
        """An array that depends on the plan and `key` alone, made by the first rank to want it."""
        return self.shared.get((self.plan.key, key), make, lambda a: _EMPTY_ARRAY_ITEMS + len(a))

    def check_has(self, pins: Sequence[Pin]) -> None:
        """Refuse data that lacks what an earlier binding of the same plan had."""
        for pin in () if pins == self.plan.pins else pins:
            check_pinned(self.snapshots[pin.dataset], pin, self.settings.split)

    def check_conversations(self) -> None:
        """Refuse a run that would cut any. This is no part of binding, since a resumed run also
        binds the settings that it is given, which may by now take in sources that it does not read.
        """
        require(not self._cuts, self._cuts)

    @functools.cached_property
    def _cuts(self) -> str:
        masked = (source for source in self.sources if source.pin.masked)
        finest = math.gcd(self.settings.seq_len, *(phase.seq_len for phase in self.plan.phases))
        settings = replace(self.settings, seq_len=finest, max_seq_len=None)
        problems = (cuts_in(s, self.snapshots[s.pin.dataset], settings) for s in masked)
        return next(filter(None, problems), "")

    def source_of(self, document: DocumentRef) -> int:
        """The index of a document's source, once it is known to exist."""
        names = self.plan.names
        if document.source not in names:
            hint = suggest(document.source, names)
            raise NotFoundError(f"this run has no source {document.source!r}. {hint}")
        source = names.index(document.source)
        if document.number >= (count := self.sources[source].array.documents):
            raise no_document(document, count)
        return source


class Binder:
    """Binds plans to a catalog's datasets, and keeps the results while the data stays the same.

    `plan_entries` and `shared_items` bound what is kept. By default it is the latest of each.
    """

    def __init__(self, catalog: Catalog, plan_entries: int = 0, shared_items: int = 0) -> None:
        self.catalog = catalog
        self._bound: Memo[BoundPlan] = Memo(plan_entries)
        self._shared: Memo[Ints] = Memo(shared_items)

    def bind(self, dataset: str, plan: Plan) -> BoundPlan:
        return self._bound.get(
            (dataset, plan.key),
            lambda: self._bind(dataset, plan),
            weigh=lambda bound: _entries(bound.plan),
            still_good=BoundPlan.is_current,
        )

    def _bind(self, dataset: str, plan: Plan) -> BoundPlan:
        settings = plan.settings
        homes = find_homes(self.catalog, dataset, plan)
        snapshots = {name: self.catalog.open(home) for name, home in homes.items()}
        index_together(snapshots, plan.pins, settings)
        sources = [find_pinned(snapshots[pin.dataset], pin, settings) for pin in plan.pins]
        for source in sources:
            if source.pin.barren:
                raise too_small(source.pin, settings)
        if plan.growing:
            plan = replace(plan, pins=tuple(source.pin for source in sources))
        ordering = ordering_of(plan)
        arrays = [source.array for source in sources]
        document_bases = starts_of([array.documents for array in arrays])
        whole = concatenate(arrays)
        return BoundPlan(
            catalog=self.catalog,
            homes=homes,
            snapshots=snapshots,
            plan=plan,
            ordering=ordering,
            sources=sources,
            array=whole,
            layout=LAYOUTS[settings.layout](whole, settings),
            shard_bases=starts_of([len(array.shards) for array in arrays]),
            document_bases=document_bases,
            quarantine=Quarantine(ordering, document_bases),
            shared=self._shared,
        )


def _entries(plan: Plan) -> int:
    """The items in a bound plan's lists. Each takes some 100 bytes."""
    listed = len(plan.settings.row_ids or ())
    phases = sum(len(phase.weights) + len(phase.quarantine) for phase in plan.phases)
    shards = sum(pin.shards for pin in plan.pins)
    return _PLAIN_PLAN_ENTRIES + listed + phases + shards
