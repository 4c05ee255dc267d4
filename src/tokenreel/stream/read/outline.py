"""All that is known of selected rows before their tokens are read: a block without its ids."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import NO_STRETCHES, NONE, Ints, between, starts_of
from tokenreel.store.array import Pieces
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.read.block import (
    RowBlock,
    RowColumns,
    StepColumns,
    TokenColumns,
    fill,
)
from tokenreel.stream.read.repeats import repetitive_rows
from tokenreel.stream.select.rows import Rows
from tokenreel.stream.select.steps import Selection
from tokenreel.stream.settings import Settings


def outline(bound: BoundPlan, seed: int, selection: Selection) -> RowBlock:
    cursors = bound.ordering.timeline.cursors(seed, selection.steps)
    steps = StepColumns(selection.steps.start, cursors, selection.step_rows)
    return RowBlock(steps, _row_columns(bound, selection.rows), _marks(bound, selection))


def filled(block: RowBlock, ids: NDArray[Any], settings: Settings) -> RowBlock:
    """An outline, with the ids that were read for it, and the marks that depend on those."""
    tokens = block.tokens._replace(ids=ids)
    if settings.mask_repeats:
        lengths = block.rows.lengths
        rows = between(starts_of(lengths))[repetitive_rows(ids, lengths)]
        tokens = TokenColumns.marked(ids, tokens.breaks, tokens.quarantined, tokens.untrained, rows)
    fill(ids, tokens.quarantined, 0)
    return block._replace(tokens=tokens)


def pieces_of(bound: BoundPlan, selection: Selection) -> tuple[Pieces, NDArray[np.bool_]]:
    """The rows as parts of documents, and which of those are quarantined."""
    pieces = selection.rows.pieces(bound.array)
    return pieces, _held(bound, selection, pieces.documents, pieces.edges[:-1])


def _marks(bound: BoundPlan, selection: Selection) -> TokenColumns:
    spans = selection.rows.spans
    breaks, quarantined, untrained = NONE, NO_STRETCHES, NO_STRETCHES
    if bound.settings.document_mask:
        pieces, held = pieces_of(bound, selection)
        breaks = pieces.edges[:-1]
        quarantined = between(pieces.edges)[held]
    elif bound.quarantine:
        quarantined = _quarantined(bound, selection)
    if bound.plan.masked:
        untrained = bound.array.untrained(spans.starts, spans.lengths)
    return TokenColumns.marked(NONE, breaks, quarantined, untrained)


def _quarantined(bound: BoundPlan, selection: Selection) -> Ints:
    """Documents are looked up only in the shards that have a quarantined one."""
    _, starts, lengths, documents, _ = selection.rows.spans
    edges = starts_of(lengths)
    stretches = between(edges)
    if not len(documents):
        near = bound.quarantine.has_any(*bound.array.documents_near(starts, lengths))
        if not near.any():
            return NO_STRETCHES
        piece_edges, documents, _ = bound.array.pieces(starts[near], lengths[near])
        near_starts = starts_of(lengths[near])[:-1]
        span = near_starts.searchsorted(piece_edges[:-1], "right") - 1
        passed_over = (edges[:-1][near] - near_starts)[span]
        stretches = between(piece_edges) + passed_over[:, None]
    return stretches[_held(bound, selection, documents, stretches[:, 0])]


def _held(
    bound: BoundPlan, selection: Selection, documents: Ints, places: Ints
) -> NDArray[np.bool_]:
    """Whether each document is quarantined in the step that has its place among the tokens."""
    step_starts = starts_of(selection.rows.spans.row_lengths)[starts_of(selection.step_rows)]
    steps = selection.steps.start + step_starts.searchsorted(places, "right") - 1
    return bound.quarantine.holds(documents, steps)


def _row_columns(bound: BoundPlan, rows: Rows) -> RowColumns:
    columns = RowColumns(rows.sources, rows.ids, rows.spans.row_lengths)
    if not LAYOUTS[bound.settings.layout].single_documents:
        return columns
    return columns._replace(
        documents=rows.spans.documents - bound.document_bases[rows.sources],
        window_starts=rows.spans.offsets - rows.crops,
        crop_offsets=rows.crops,
    )
