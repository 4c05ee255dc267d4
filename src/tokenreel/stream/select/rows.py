"""Finds the rows at positions of the global order, and where their tokens are."""

from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints, groups
from tokenreel.order.keys import as_keys, derive
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.layouts.base import Spans


class Rows(NamedTuple):
    """Some rows of a run, as spans of `BoundPlan.array`."""

    sources: Ints  # (rows,) indexes into the plan's pins
    ids: Ints  # (rows,) each in its source
    spans: Spans
    crops: Ints  # (rows,) the tokens that `crop` took from the front of each


def rows_at(bound: BoundPlan, seed: int, positions: Ints) -> Rows:
    ordering = bound.ordering
    sources, ids = ordering.rows(seed, positions)
    spans = _cut(bound, sources, ids)
    if not bound.settings.crop:
        return Rows(sources, ids, spans, np.zeros_like(ids))
    epochs, _ = ordering.timeline.epochs.places(positions)
    keys = derive(derive(ordering.source_keys(seed, "crop")[sources], epochs), ids)
    choices = np.clip(spans.lengths - 2, 0, bound.settings.crop) + 1  # one pair is always left
    crops = (keys % as_keys(choices)).astype(np.int64)
    cropped = Spans(spans.counts, spans.starts + crops, spans.lengths - crops)
    return Rows(sources, ids, cropped, crops)


def _cut(bound: BoundPlan, sources: Ints, ids: Ints) -> Spans:
    if len(bound.sources) == 1 or not len(ids):
        return bound.sources[0].layout.cut(ids)
    found = []
    for source, where in groups(sources):
        counts, starts, lengths = bound.sources[source].layout.cut(ids[where])
        found.append([np.repeat(where, counts), bound.token_bases[source] + starts, lengths])
    return Spans.from_table(np.concatenate(found, axis=1), len(ids))
