"""Finds the steps and rows that have a document, by inverting the order."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from tokenreel.errors import NotFoundError, UsageError
from tokenreel.store.manifest import Count
from tokenreel.store.origins import Wanted
from tokenreel.stream.documents import Document, describe_documents, find_documents
from tokenreel.stream.plan.plan import DocumentRef, Steps
from tokenreel.stream.selection import Selector, Share, WorldSize, rank_of
from tokenreel.values import Value

_MOST_DOCUMENTS, _MOST_PLACES = 1000, 100_000


class DocumentQuery(Value, frozen=True, kw_only=True):
    id: str | None = None
    input: str | None = None
    line: Count | None = None
    document: DocumentRef | None = None
    steps: Steps | None = None
    step: Count = 0  # without `steps`: look through the first whole pass from this one on
    world_size: WorldSize = 1


class Place(Value, frozen=True, order=True):
    step: int = 0
    row: int = 0
    rank: int = 0
    row_id: int = 0
    skipped: bool = False
    quarantined: bool = False


class Location(Value, frozen=True):
    document: Document
    places: tuple[Place, ...] = ()


class Locations(Value, frozen=True):
    locations: tuple[Location, ...] = ()


def locate(selector: Selector, query: DocumentQuery) -> Locations:
    found, room = [], _MOST_PLACES
    for source, number in _documents(selector, query):
        steps = _steps(selector, source, query)
        places = list(itertools.islice(_places(selector, source, number, steps, query), room + 1))
        if (room := room - len(places)) < 0:
            raise UsageError(f"there are over {_MOST_PLACES:,} places. Give a range of `steps`.")
        name = selector.plan.pins[source].name
        [document] = describe_documents(selector.arrays[source], name, np.array([number]))
        found.append(Location(document, tuple(sorted(places))))
    return Locations(tuple(found))


def _documents(selector: Selector, query: DocumentQuery) -> list[tuple[int, int]]:
    """The source and number of each document that the query names."""
    ways = [query.id, query.input, query.document]
    if sum(way is not None for way in ways) != 1 or (query.line is not None and not query.input):
        raise UsageError("name one document: by its id, its input and line, or its number.")
    if query.document:
        return [(selector.source_of(query.document), query.document.number)]
    wanted = Wanted(query.id, query.input, query.line)
    matches = (
        (source, number)
        for source, array in enumerate(selector.arrays)
        for number in find_documents(array, wanted)
    )
    found = list(itertools.islice(matches, _MOST_DOCUMENTS + 1))
    if len(found) > _MOST_DOCUMENTS:
        raise UsageError(f"over {_MOST_DOCUMENTS:,} documents {wanted}. Name one input and line.")
    if not found:
        raise NotFoundError(
            f"no {selector.plan.settings.split} documents of this run {wanted}. A document is "
            "known by its first line. It may also be held out, in a source that the run does not "
            "read, or appended since the run began."
        )
    return found


def _steps(selector: Selector, source: int, query: DocumentQuery) -> range:
    ordering, timeline = selector.ordering, selector.ordering.timeline
    if query.steps:
        return range(query.steps.start, min(query.steps.stop, ordering.ready_steps))
    now = min(timeline.start(min(query.step, ordering.ready_steps)), timeline.end)
    stop = timeline.step_from(ordering.after_next_pass(source, now))
    if (size := selector.plan.settings.bucket_steps) and 0 < stop <= ordering.ready_steps:
        stop = timeline.group(stop - 1, size, ordering.phase_steps).stop
    return range(min(stop, ordering.ready_steps))


def _places(
    selector: Selector, source: int, number: int, steps: range, query: DocumentQuery
) -> Iterator[Place]:
    ordering, timeline = selector.ordering, selector.ordering.timeline
    seed, size = selector.plan.settings.seed, selector.plan.settings.bucket_steps
    document = np.array([selector.document_bases[source] + number])
    if not steps:
        return

    def group(step: int) -> range:
        """The steps among which bucketing may move this one's rows."""
        return timeline.group(step, size or 1, ordering.phase_steps)

    @functools.lru_cache(maxsize=1)
    def sorted_rows(steps: range) -> list[int]:
        return list(selector.positions(seed, steps, Share())[1].tolist())

    within = timeline.extent(range(group(steps[0]).start, group(steps[-1]).stop))
    for row_id in selector.rows_with(source, number).tolist():
        for position in ordering.positions(seed, source, row_id, within):
            if (step := timeline.step_with(position)) is None:
                continue
            row = position - timeline.start(step)
            if size:
                around = group(step)
                later, row = divmod(sorted_rows(around).index(position), timeline.batch_size(step))
                step = around.start + later
            if step in steps:
                rank = rank_of(row, len(timeline.span(step)), query.world_size)
                held = bool(selector.quarantine.holds(document, step)[0])
                yield Place(step, row, rank, row_id, timeline.unskipped(step) != step, held)
