"""From a source's rows to the steps that have them. It inverts the order, and replays nothing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints, ranges, starts_of
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.select.rows import Drawn, cut
from tokenreel.stream.select.steps import places_of


class Sightings(NamedTuple):
    """Parts of documents, each in one row of one step. Every array is (parts,)."""

    documents: Ints  # numbered across the run
    starts: Ints  # in the document
    lengths: Ints
    steps: Ints
    rows: Ints  # in the step, over all ranks
    row_ids: Ints

    def where(self, chosen: Ints) -> "Sightings":
        return Sightings._make(column[chosen] for column in self)


def sightings(
    bound: BoundPlan, source: int, row_ids: Ints, steps: range, unshared: bool = False
) -> Iterator[Sightings]:
    """What these whole rows hold, each time that one of the steps has them, skipped or not.

    With `unshared`, a token that ends one row and starts the next is given only for the second.
    """
    if not steps:
        return
    ordering = bound.ordering
    seed = bound.settings.seed
    groups = range(ordering.group(steps[0]).start, ordering.group(steps[-1]).stop)
    for positions, ids in ordering.positions(
        seed, source, row_ids, ordering.timeline.extent(groups)
    ):
        firsts, places = places_of(bound, seed, positions)
        _, pieces = ordering.timeline.pieces_of(np.maximum(firsts, 0))
        stops = np.minimum(firsts + pieces, steps.stop) * (firsts >= 0)
        firsts = np.maximum(firsts, steps.start)
        had, numbers = ranges(firsts, np.maximum(stops - firsts, 0))
        if not len(had):
            continue
        rows = cut(bound, seed, Drawn(positions[had], np.full_like(had, source), ids[had], numbers))
        if unshared:
            rows = rows._replace(spans=bound.layout.unshared(rows.spans))
        edges, documents, starts = rows.pieces(bound.array)
        own = starts_of(rows.spans.row_lengths).searchsorted(edges[:-1], "right") - 1
        lengths = np.diff(edges)
        yield Sightings(documents, starts, lengths, numbers[own], places[had[own]], rows.ids[own])
