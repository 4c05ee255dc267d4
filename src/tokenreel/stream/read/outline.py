"""All that is known of selected rows before their tokens are read: a block without its ids."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import NONE, Ints, starts_of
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
        untrained = _between(starts_of(lengths))[repetitive_rows(ids, lengths)]
        tokens = TokenColumns.marked(ids, tokens.breaks, tokens.quarantined, untrained)
    fill(ids, tokens.quarantined, 0)
    return block._replace(tokens=tokens)


def pieces_of(bound: BoundPlan, selection: Selection) -> tuple[Pieces, NDArray[np.bool_]]:
    """The rows as parts of documents, and which of those are quarantined."""
    spans = selection.rows.spans
    if len(spans.documents):
        pieces = Pieces(starts_of(spans.lengths), spans.documents, spans.offsets)
    else:
        pieces = bound.array.pieces(spans.starts, spans.lengths)
    step_starts = starts_of(spans.row_lengths)[starts_of(selection.step_rows)]
    steps = selection.steps.start + step_starts.searchsorted(pieces.edges[:-1], "right") - 1
    return pieces, bound.quarantine.holds(pieces.documents, steps)


def _marks(bound: BoundPlan, selection: Selection) -> TokenColumns:
    if not (bound.settings.document_mask or bound.quarantine):
        return TokenColumns.marked()
    pieces, held = pieces_of(bound, selection)
    breaks = pieces.edges[:-1] if bound.settings.document_mask else NONE
    return TokenColumns.marked(breaks=breaks, quarantined=_between(pieces.edges)[held])


def _between(edges: Ints) -> Ints:
    """The stretch from each edge to the next."""
    return np.stack([edges[:-1], edges[1:]], axis=1)


def _row_columns(bound: BoundPlan, rows: Rows) -> RowColumns:
    columns = RowColumns(rows.sources, rows.ids, rows.spans.row_lengths)
    if not LAYOUTS[bound.settings.layout].single_documents:
        return columns
    return columns._replace(
        documents=rows.spans.documents - bound.document_bases[rows.sources],
        window_starts=rows.spans.offsets - rows.crops,
        crop_offsets=rows.crops,
    )
