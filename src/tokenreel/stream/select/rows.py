"""Finds the rows at positions of the global order, and where their tokens are."""

from typing import NamedTuple

import numpy as np

from tokenreel.arrays import NONE, Ints, starts_of
from tokenreel.order.keys import as_keys, derive
from tokenreel.store.array import Pieces, TokenArray
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.layouts.base import Spans


class Rows(NamedTuple):
    """Some rows of a run, as spans of `BoundPlan.array`."""

    sources: Ints  # (rows,) indexes into the plan's pins
    ids: Ints  # (rows,) each in its source
    spans: Spans
    crops: Ints  # (rows,) the tokens that `crop` took from the front of each

    def pieces(self, array: TokenArray) -> Pieces:
        """The rows as parts of documents."""
        spans = self.spans
        if len(spans.documents):
            return Pieces(starts_of(spans.lengths), spans.documents, spans.offsets)
        return array.pieces(spans.starts, spans.lengths)


class Drawn(NamedTuple):
    """Some rows of a run, as far as its order says. That reads no file."""

    positions: Ints  # (rows,)
    sources: Ints  # (rows,)
    ids: Ints  # (rows,) of whole rows
    steps: Ints  # (rows,) with `max_seq_len`, each has a piece of its row, and this says which

    @classmethod
    def at(cls, bound: BoundPlan, seed: int, positions: Ints, steps: Ints = NONE) -> "Drawn":
        return cls(positions, *bound.ordering.rows(seed, positions), steps)

    def part(self, first: int, stop: int) -> "Drawn":
        return Drawn._make(column[first:stop] for column in self)


def cut(bound: BoundPlan, seed: int, drawn: Drawn) -> Rows:
    ordering = bound.ordering
    positions, sources, ids, steps = drawn
    spans = bound.layout.cut(bound.shard_bases[sources], ids)
    if longest := bound.settings.max_seq_len:
        piece, pieces = ordering.timeline.pieces_of(steps)
        seq_len = longest // pieces
        starts = spans.starts + piece * seq_len
        spans = spans._replace(starts=starts, lengths=seq_len + bound.settings.shift)
        ids = ids * pieces + piece
    if not bound.settings.crop:
        return Rows(sources, ids, spans, np.zeros_like(ids))
    epochs, _ = ordering.timeline.epochs.places(positions)
    keys = derive(derive(ordering.source_keys(seed, "crop")[sources], epochs), ids)
    choices = np.clip(spans.lengths - 2, 0, bound.settings.crop) + 1  # one pair is always left
    crops = (keys % as_keys(choices)).astype(np.int64)
    cropped = spans._replace(
        starts=spans.starts + crops, lengths=spans.lengths - crops, offsets=spans.offsets + crops
    )
    return Rows(sources, ids, cropped, crops)
