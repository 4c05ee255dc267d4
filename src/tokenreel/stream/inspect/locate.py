"""Finds the steps and rows that have a document, by inverting the order."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np

from tokenreel.arrays import Ints, by_shard
from tokenreel.errors import NotFoundError, UsageError
from tokenreel.store.finding import find_documents
from tokenreel.store.manifest import Count
from tokenreel.store.origins import Wanted
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.inspect.documents import Document, describe_in_run
from tokenreel.stream.plan.plan import DocumentRef, Steps
from tokenreel.stream.select.inverse import sightings
from tokenreel.stream.select.share import WorldSize, rank_of
from tokenreel.values import Value

MOST_WANTED = 10_000  # in one query
_MOST_DOCUMENTS = 1000  # and for each that is `wanted`, a few more
_MOST_FOR_EACH = 10
_MOST_PLACES = 100_000


class DocumentQuery(Value, frozen=True, kw_only=True):
    """Asks where documents are, naming them by one of `id`, `input`, `document` and `wanted`."""

    id: str | None = None
    input: str | None = None
    line: Count | None = None
    document: DocumentRef | None = None
    wanted: Annotated[tuple[Wanted, ...], msgspec.Meta(max_length=MOST_WANTED)] = ()
    steps: Steps | None = None
    step: Count = 0  # without `steps`: look through the first whole pass from this one on
    world_size: WorldSize = 1


class Place(Value, frozen=True, order=True):
    """A row of a step, and the part of a document that it has."""

    step: int = 0
    row: int = 0
    rank: int = 0
    row_id: int = 0
    skipped: bool = False
    quarantined: bool = False
    start: int = 0  # in the document; a 0.1 server gives neither this nor `tokens`
    tokens: int = 0


class Location(Value, frozen=True):
    """A document, and the rows that have any of it, in order."""

    document: Document
    places: tuple[Place, ...] = ()


class Locations(Value, frozen=True):
    """One location for each document that matches."""

    locations: tuple[Location, ...] = ()
    missing: tuple[int, ...] = ()  # indexes of those `wanted` that match none


def locate(bound: BoundPlan, query: DocumentQuery) -> Locations:
    documents, missing = _documents(bound, query)
    places: list[list[Place]] = []
    for source, _, numbers in by_shard(bound.document_bases, documents):
        steps = _steps(bound, source, query)
        room = _MOST_PLACES - sum(map(len, places))
        places += places_with(bound, source, numbers, steps, query.world_size, room)
    described = describe_in_run(bound, documents)
    return Locations(tuple(map(Location, described, map(tuple, places))), missing)


def places_with(
    bound: BoundPlan,
    source: int,
    numbers: Ints,
    steps: range,
    world_size: int = 1,
    most: float = float("inf"),
) -> list[list[Place]]:
    """For each of some documents of a source, the rows of these steps that have it, in order."""
    documents = bound.document_bases[source] + numbers
    places: dict[int, list[Place]] = {document: [] for document in documents.tolist()}
    if not steps or not places:
        return [[] for _ in documents]
    timeline = bound.ordering.timeline
    row_ids = np.unique(np.concatenate(list(map(bound.sources[source].layout.rows_with, numbers))))
    for seen in sightings(bound, source, row_ids, steps):
        seen = seen.where(np.flatnonzero(np.isin(seen.documents, documents)))
        if (most := most - len(seen.steps)) < 0:
            raise UsageError(f"there are over {_MOST_PLACES:,} places. Give a range of `steps`.")
        columns = (
            *seen,
            timeline.spans_of(seen.steps)[1],
            timeline.skipped(seen.steps),
            bound.quarantine.holds(seen.documents, seen.steps),
        )
        for document, start, tokens, step, row, row_id, step_rows, skipped, held in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            rank = rank_of(row, step_rows, world_size)
            places[document].append(Place(step, row, rank, row_id, skipped, held, start, tokens))
    return [sorted(places[document]) for document in documents.tolist()]


def through_next_pass(bound: BoundPlan, source: int, step: int) -> range:
    """The steps from 0 to the end of the first pass over a source that starts from `step` on."""
    ordering = bound.ordering
    timeline = ordering.timeline
    now = min(timeline.start(min(step, ordering.ready_steps)), timeline.end)
    stop = timeline.step_from(ordering.after_next_pass(source, now))
    if 0 < stop <= ordering.ready_steps:
        stop = ordering.group(stop - 1).stop
    return range(min(stop, ordering.ready_steps))


def not_in_run(split: str, wanted: Sequence[Wanted]) -> NotFoundError:
    others = f", or match the other {len(wanted) - 1:,}" if len(wanted) > 1 else ""
    return NotFoundError(
        f"no {split} documents of this run {wanted[0]}{others}. A document is known by its first "
        "line. It may also be held out, in a source that the run does not read, or appended since "
        "the run began."
    )


def _documents(bound: BoundPlan, query: DocumentQuery) -> tuple[Ints, tuple[int, ...]]:
    """Those that the query names, by their numbers across the run; and what it names in vain."""
    ways = [query.id, query.input, query.document, query.wanted or None]
    if sum(way is not None for way in ways) != 1 or (query.line is not None and not query.input):
        raise UsageError("name one document: by its id, its input and line, or its number.")
    if query.document:
        first = bound.document_bases[bound.source_of(query.document)]
        return np.array([first + query.document.number]), ()
    wanted = query.wanted or (Wanted(query.id, query.input, query.line),)
    found = find_documents(bound.array, wanted)
    documents = np.unique(found.documents)
    if not (query.wanted or len(documents)):
        raise not_in_run(bound.settings.split, wanted)
    most = _MOST_DOCUMENTS + len(query.wanted) * _MOST_FOR_EACH
    if len(documents) > most:
        commonest = wanted[np.bincount(found.names).argmax()]
        raise UsageError(
            f"over {most:,} documents match, and most {commonest}. Name one input and line."
        )
    return documents, tuple(np.setdiff1d(np.arange(len(wanted)), found.names).tolist())


def _steps(bound: BoundPlan, source: int, query: DocumentQuery) -> range:
    if query.steps:
        return range(query.steps.start, min(query.steps.stop, bound.ordering.ready_steps))
    return through_next_pass(bound, source, query.step)
