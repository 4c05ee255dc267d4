"""All that is known of selected rows before their tokens are read: a block without its ids."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints, starts_of
from tokenreel.store.array import Pieces
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.read.block import (
    NONE,
    RowBlock,
    RowColumns,
    StepColumns,
    TokenColumns,
    fill,
)
from tokenreel.stream.select.rows import Rows
from tokenreel.stream.select.steps import Selection


def outline(bound: BoundPlan, seed: int, selection: Selection) -> RowBlock:
    cursors = bound.ordering.timeline.cursors(seed, selection.steps)
    steps = StepColumns(selection.steps.start, cursors, selection.step_rows)
    return RowBlock(steps, _row_columns(bound, selection.rows), _marks(bound, selection))


def filled(block: RowBlock, ids: NDArray[Any]) -> RowBlock:
    """An outline, with the ids that were read for it. Those in quarantine are wiped."""
    fill(ids, block.tokens.quarantined, 0)
    return block._replace(tokens=block.tokens._replace(ids=ids))


def pieces_of(bound: BoundPlan, selection: Selection) -> tuple[Pieces, NDArray[np.bool_]]:
    """The rows as parts of documents, and which of those are quarantined."""
    spans = selection.rows.spans
    pieces = bound.array.pieces(spans.starts, spans.lengths)
    step_starts = starts_of(spans.row_lengths)[starts_of(selection.step_rows)]
    steps = selection.steps.start + step_starts.searchsorted(pieces.edges[:-1], "right") - 1
    return pieces, bound.quarantine.holds(pieces.documents, steps)


def _marks(bound: BoundPlan, selection: Selection) -> TokenColumns:
    if not (bound.settings.document_mask or bound.quarantine):
        return TokenColumns.marked(NONE)
    pieces, held = pieces_of(bound, selection)
    stretches: Ints = np.stack([pieces.edges[:-1], pieces.edges[1:]], axis=1)
    breaks = pieces.edges[:-1] if bound.settings.document_mask else NONE
    return TokenColumns.marked(NONE, breaks, stretches[held])


def _row_columns(bound: BoundPlan, rows: Rows) -> RowColumns:
    columns = RowColumns(rows.sources, rows.ids, rows.spans.row_lengths)
    if not LAYOUTS[bound.settings.layout].single_documents:
        return columns
    documents = bound.array.document_at(rows.spans.starts)
    document_starts, _ = bound.array.document_spans(documents)
    return columns._replace(
        documents=documents - bound.document_bases[rows.sources],
        window_starts=rows.spans.starts - rows.crops - document_starts,
        crop_offsets=rows.crops,
    )
