"""What a saved run has done with a dataset's documents."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints, by_shard, starts_of
from tokenreel.curate.documents import Part
from tokenreel.errors import MismatchError, NotFoundError, TokenreelError, require
from tokenreel.store.array import TokenArray
from tokenreel.store.catalog import Catalog
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.bound import Binder, BoundPlan
from tokenreel.stream.inspect.reads import Reads, reads_of_shard
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.state import read_state
from tokenreel.trainer.saved.states import find_state
from tokenreel.values import digest

State = Mapping[str, Any] | str | os.PathLike[str]

_SORTED_ROWS = 2**25  # of `bucket_steps`, kept since every shard has rows in every group
_SOURCE_SHIFT = 48  # a document's identity is its stored source, above its start in that


class Shared(NamedTuple):
    """Documents of the dataset that one of the run's sources has too."""

    source: int  # of the run
    where: Ints  # (documents,) among those asked about
    numbers: Ints  # (documents,) in the run's source


class SavedRun:
    """A run at a checkpoint. It may read the documents directly, or through views."""

    def __init__(self, catalog: Catalog, dataset: str, state: State) -> None:
        saved = state if isinstance(state, Mapping) else find_state(state).state
        plan, cursor = read_state(saved)
        require(
            not plan.row_ids_sha256,
            "this run has `row_ids`, and its state holds only their hash, so it cannot say what "
            "was read. `locate` takes the run's --settings too.",
        )
        self.sha256 = digest(dict(saved))
        self._snapshot = catalog.open(dataset)
        self.bound = _bind(catalog, dataset, plan)
        self.step = self.bound.ordering.step_at(cursor)
        # The run's names for this dataset, and for those that have the same documents.
        stored = self._snapshot.parent or self._snapshot
        theirs = self.bound.snapshots.items()
        self._direct = {name for name, other in theirs if _same(other, self._snapshot)}
        self._related = {name for name, other in theirs if _same(other.parent or other, stored)}
        self._identities = functools.cache(self._sorted_identities)
        self._all_reads = functools.cache(self._reads_of_source)

    def matches(self, part: Part, numbers: Ints) -> Iterator[Shared]:
        """Where the run has some documents of a part of the dataset."""
        if part.split != self.bound.settings.split:
            return
        identities = None
        for source, (pin, array, _) in enumerate(self.bound.sources):
            if pin.dataset in self._direct:
                if pin.source == part.source:
                    where = np.flatnonzero(numbers < array.documents)
                    yield Shared(source, where, numbers[where])
            elif pin.dataset in self._related and array.documents:
                if identities is None:
                    own = TokenArray.of(*part.prefix)
                    identities = self._identify(self._snapshot, part.source, own, numbers)
                known, order = self._identities(source)
                at = known.searchsorted(identities) % len(known)
                where = np.flatnonzero(known[at] == identities)
                yield Shared(source, where, order[at[where]])

    def reads(self, part: Part, numbers: Ints) -> Reads:
        """Of one shard's documents, in the steps before the checkpoint."""
        total = Reads.none(len(numbers))
        for source, where, own in self.matches(part, numbers):
            if not len(where):
                continue
            pin, array, _ = self.bound.sources[source]
            if pin.dataset in self._direct:
                [(shard, _, own)] = by_shard(array.document_starts, own)
                reads = reads_of_shard(self.bound, source, shard, range(self.step))
            else:  # they may be in any of its shards
                reads = self._all_reads(source)
            total.tokens[where] += reads.tokens[own]
            total.first_steps[where] = np.minimum(total.first_steps[where], reads.first_steps[own])
        return total

    def quarantined(self, part: Part, numbers: Ints) -> NDArray[np.bool_]:
        """From any step, even one that is still to come."""
        held = np.zeros(len(numbers), np.bool_)
        for source, where, own in self.matches(part, numbers) if self.bound.quarantine else ():
            documents = self.bound.document_bases[source] + own
            held[where] |= self.bound.quarantine.has_any(documents, documents + 1)
        return held

    def _reads_of_source(self, source: int) -> Reads:
        shards = range(self.bound.sources[source].pin.shards)
        each = (reads_of_shard(self.bound, source, shard, range(self.step)) for shard in shards)
        return Reads._make(map(np.concatenate, zip(*each, strict=True)))

    def _sorted_identities(self, source: int) -> tuple[Ints, Ints]:
        """Those of a source's documents, and the number of each."""
        pin, array, _ = self.bound.sources[source]
        snapshot = self.bound.snapshots[pin.dataset]
        identities = self._identify(snapshot, pin.source, array, np.arange(array.documents))
        order = np.argsort(identities)
        return identities[order], order

    def _identify(self, snapshot: Snapshot, source: str, array: TokenArray, numbers: Ints) -> Ints:
        """What is the same for a document of one split, in a dataset and in all views of that."""
        names = sorted((self._snapshot.parent or self._snapshot).header.sources)
        parent = snapshot.header.parent
        homes = [names.index(p.source) for p in parent.splits] if parent else [names.index(source)]
        edges = starts_of([table.token_starts[n] for table, n in array.stored.shards.prefixes])
        starts = array.stored_starts(numbers)
        home = edges.searchsorted(starts, "right") - 1
        identities: Ints = (np.array(homes)[home] << _SOURCE_SHIFT) + starts - edges[home]
        return identities


def _bind(catalog: Catalog, dataset: str, plan: Plan) -> BoundPlan:
    """A state does not name its dataset, so this tries each that has the same documents."""
    binder = Binder(catalog, shared_items=_SORTED_ROWS)
    errors = []
    for candidate in _relatives(catalog, dataset):
        try:
            return binder.bind(candidate, plan)
        except (MismatchError, NotFoundError) as error:
            errors.append(error)
    raise type(errors[0])(
        f"the state does not fit {dataset}, its parent, or a view beside them. Give the dataset "
        f"that the run read. In detail: {errors[0]}"
    )


def _relatives(catalog: Catalog, dataset: str) -> Iterator[str]:
    """The dataset, its parent, and then the views of the same tokens in the folders beside them."""
    yield dataset
    snapshot = catalog.open(dataset)
    stored = snapshot.parent or snapshot
    if snapshot.parent:
        yield stored.elsewhere.url if stored.elsewhere else str(stored.root)
    if snapshot.elsewhere:
        return
    for folder in dict.fromkeys([snapshot.root.parent, stored.root.parent]):
        for records in sorted(folder.glob("*/manifest")):
            try:
                parent = catalog.open(str(records.parent)).parent
            except TokenreelError:
                continue
            if parent and _same(parent, stored):
                yield str(records.parent)


def _same(one: Snapshot, other: Snapshot) -> bool:
    return one is other or os.path.samefile(one.root, other.root)
