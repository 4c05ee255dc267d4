"""Finds the steps and rows that have a document, by inverting the order."""

import itertools
from collections.abc import Iterator

import numpy as np

from tokenreel.errors import NotFoundError, UsageError
from tokenreel.store.manifest import Count
from tokenreel.store.origins import Wanted
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.inspect.documents import Document, describe_documents, find_documents
from tokenreel.stream.plan.plan import DocumentRef, Steps
from tokenreel.stream.select.share import WorldSize, rank_of
from tokenreel.stream.select.steps import place_of
from tokenreel.values import Value

_MOST_DOCUMENTS = 1000
_MOST_PLACES = 100_000


class DocumentQuery(Value, frozen=True, kw_only=True):
    """Asks where documents are, naming them by one of `id`, `input` and `document`."""

    id: str | None = None
    input: str | None = None
    line: Count | None = None
    document: DocumentRef | None = None
    steps: Steps | None = None
    step: Count = 0  # without `steps`: look through the first whole pass from this one on
    world_size: WorldSize = 1


class Place(Value, frozen=True, order=True):
    """A row of a step."""

    step: int = 0
    row: int = 0
    rank: int = 0
    row_id: int = 0
    skipped: bool = False
    quarantined: bool = False


class Location(Value, frozen=True):
    """A document, and the rows that have any of it, in order."""

    document: Document
    places: tuple[Place, ...] = ()


class Locations(Value, frozen=True):
    """One location for each document that matches."""

    locations: tuple[Location, ...] = ()


def locate(bound: BoundPlan, query: DocumentQuery) -> Locations:
    found = []
    room = _MOST_PLACES
    for source, number in _documents(bound, query):
        steps = _steps(bound, source, query)
        places = list(itertools.islice(_places(bound, source, number, steps, query), room + 1))
        if (room := room - len(places)) < 0:
            raise UsageError(f"there are over {_MOST_PLACES:,} places. Give a range of `steps`.")
        pin, array, _ = bound.sources[source]
        [document] = describe_documents(array, pin.name, np.array([number]))
        found.append(Location(document, tuple(sorted(places))))
    return Locations(tuple(found))


def _documents(bound: BoundPlan, query: DocumentQuery) -> list[tuple[int, int]]:
    """The source and number of each document that the query names."""
    ways = [query.id, query.input, query.document]
    if sum(way is not None for way in ways) != 1 or (query.line is not None and not query.input):
        raise UsageError("name one document: by its id, its input and line, or its number.")
    if query.document:
        return [(bound.source_of(query.document), query.document.number)]
    wanted = Wanted(query.id, query.input, query.line)
    matches = (
        (source, number)
        for source, pinned in enumerate(bound.sources)
        for number in find_documents(pinned.array, wanted)
    )
    found = list(itertools.islice(matches, _MOST_DOCUMENTS + 1))
    if len(found) > _MOST_DOCUMENTS:
        raise UsageError(f"over {_MOST_DOCUMENTS:,} documents {wanted}. Name one input and line.")
    if not found:
        raise NotFoundError(
            f"no {bound.settings.split} documents of this run {wanted}. A document is "
            "known by its first line. It may also be held out, in a source that the run does not "
            "read, or appended since the run began."
        )
    return found


def _steps(bound: BoundPlan, source: int, query: DocumentQuery) -> range:
    ordering = bound.ordering
    timeline = ordering.timeline
    if query.steps:
        return range(query.steps.start, min(query.steps.stop, ordering.ready_steps))
    now = min(timeline.start(min(query.step, ordering.ready_steps)), timeline.end)
    stop = timeline.step_from(ordering.after_next_pass(source, now))
    if 0 < stop <= ordering.ready_steps:
        stop = ordering.bucket_group(stop - 1).stop
    return range(min(stop, ordering.ready_steps))


def _places(
    bound: BoundPlan, source: int, number: int, steps: range, query: DocumentQuery
) -> Iterator[Place]:
    if not steps:
        return
    ordering = bound.ordering
    timeline = ordering.timeline
    document = np.array([bound.document_bases[source] + number])
    groups = range(ordering.bucket_group(steps[0]).start, ordering.bucket_group(steps[-1]).stop)
    within = timeline.extent(groups)
    for row_id in bound.sources[source].layout.rows_with(number).tolist():
        for position in ordering.positions(bound.settings.seed, source, row_id, within):
            place = place_of(bound, bound.settings.seed, position)
            if place and place[0] in steps:
                step, row = place
                rank = rank_of(row, len(timeline.span(step)), query.world_size)
                held = bool(bound.quarantine.holds(document, step)[0])
                yield Place(step, row, rank, row_id, timeline.unskipped(step) != step, held)
