"""Lays a block's rows out as batches. That is cheapest when worked out for all of them at once."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints, starts_of
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.settings import Settings

Stretches = Sequence[Sequence[int]]  # each a start and a stop
_Columns = tuple[Ints, Ints, Ints]  # stretches inside rows: each one's row, start and stop

_FILLER_INPUTS = 2  # a row with nothing to attend to would give NaN


class NarrowBatch(NamedTuple):
    """A batch in its final shape, but with narrow tokens, and its masks as stretches of cells.

    Cells count along the batch's rows, end to end.
    """

    inputs: NDArray[Any]  # (rows, width)
    targets: NDArray[Any]  # (rows, width); without `shift`, the same array
    blanked: Stretches  # inputs that become `pad_id`
    loss_gaps: Stretches  # targets that are ignored
    padding: Stretches | None  # what `attention_mask` hides, if there is to be one
    segments: Sequence[int] | None  # with `document_mask`: their lengths, which cover all cells


class Collator:
    """The batches of a block: batch i has its rows from `edges[i]` up to `edges[i + 1]`.

    A batch with no rows gets one filler row.
    """

    def __init__(self, block: RowBlock, edges: Ints, settings: Settings) -> None:
        grid = _Grid(block.rows.lengths, edges, settings)
        tokens = block.tokens
        self.loss_tokens: list[int] = np.diff(starts_of(block.loss_tokens())[edges]).tolist()
        self._settings = settings
        self._ids = tokens.ids
        self._token_edges = grid.token_starts[grid.edges].tolist()
        self._widths = grid.widths.tolist()
        self._holes = grid.holes()
        self._visible = grid.by_batch(grid.visible) if settings.flatten else None

        shift = int(settings.shift)
        no_input = grid.tails(np.minimum(grid.visible, grid.lengths))
        no_target = grid.tails(np.maximum(grid.lengths - shift, 0))
        self._blanked = grid.as_cells(no_input, grid.in_rows(tokens.quarantined, 0))
        self._loss_gaps = grid.as_cells(no_target, grid.in_rows(tokens.loss_gaps, shift))
        masked = not (settings.document_mask or LAYOUTS[settings.layout].full_rows)
        self._padding = grid.as_cells(grid.tails(grid.visible)) if masked else None
        self._segments = grid.segments(tokens.breaks) if settings.document_mask else None

    def narrow(self, batch: int) -> NarrowBatch:
        inputs = targets = self._rows(batch)
        if self._settings.shift:
            inputs, targets = inputs[:, :-1], inputs[:, 1:]
        if self._visible:
            inputs = _joined(inputs, self._visible[batch])
            targets = _joined(targets, self._visible[batch]) if self._settings.shift else inputs
        return NarrowBatch(
            inputs,
            targets,
            self._blanked[batch],
            self._loss_gaps[batch],
            self._padding[batch] if self._padding else None,
            self._segments[batch] if self._segments else None,
        )

    def _rows(self, batch: int) -> NDArray[Any]:
        """The batch's tokens as (rows, width + shift), with zeros after the short rows."""
        start = self._token_edges[batch]
        stop = self._token_edges[batch + 1]
        width = self._widths[batch] + self._settings.shift
        if not (holes := self._holes[batch]):
            return self._ids[start:stop].reshape(-1, width)
        zeros = np.zeros(width, self._ids.dtype)
        parts: list[NDArray[Any]] = []
        for row_stop, missing in holes:
            parts += self._ids[start:row_stop], zeros[:missing]
            start = row_stop
        return np.concatenate([*parts, self._ids[start:stop]]).reshape(-1, width)


def input_lengths(lengths: Ints, settings: Settings) -> Ints:
    """How much of each row a model attends to."""
    return np.maximum(lengths - settings.shift, 1)


class _Grid:
    """Where each row lies in its batch. A filler is a row with no tokens."""

    def __init__(self, lengths: Ints, edges: Ints, settings: Settings) -> None:
        counts = np.diff(edges)
        if not counts.all():
            lengths = np.insert(lengths, edges[:-1][counts == 0], 0)
            counts = np.maximum(counts, 1)
        self.lengths = lengths  # (rows,)
        self.edges = starts_of(counts)  # (batches + 1,)
        self.token_starts = starts_of(lengths)  # (rows + 1,)
        filler = min(_FILLER_INPUTS, settings.seq_len)
        self.visible = np.where(lengths > 0, input_lengths(lengths, settings), filler)  # (rows,)
        longest = np.maximum.reduceat(self.visible, self.edges[:-1])
        self.widths = LAYOUTS[settings.layout].batch_widths(longest, settings)  # (batches,)
        row_widths = np.repeat(self.widths, counts)
        self._missing = row_widths + settings.shift - lengths  # (rows,)
        self._cells = self.visible if settings.flatten else row_widths  # (rows,) how many each has
        self._cell_starts = starts_of(self._cells)  # (rows + 1,) over all batches
        self._batch_starts = np.repeat(self._cell_starts[self.edges[:-1]], counts)  # (rows,)

    def holes(self) -> list[list[list[int]]]:
        """For each batch's short rows: where their tokens stop, and how many are missing."""
        rows = np.flatnonzero(self._missing)
        return self._grouped(rows, self.token_starts[rows + 1], self._missing[rows])

    def tails(self, starts: Ints) -> _Columns:
        """In each row, the stretch from a column to its end."""
        rows = np.flatnonzero(starts < self._cells)
        return rows, starts[rows], self._cells[rows]

    def in_rows(self, stretches: Ints, shift: int) -> _Columns:
        """Stretches of tokens as stretches of columns, moved left by `shift`."""
        rows = self._rows_of(stretches[:, 0])
        starts, stops = stretches.T - self.token_starts[rows] - shift
        return rows, np.maximum(starts, 0), np.minimum(stops, self._cells[rows])

    def as_cells(self, *stretches: _Columns) -> list[list[list[int]]]:
        """For each batch: the stretches in its rows, as its own cells."""
        table = np.concatenate(stretches, axis=1)
        rows, starts, stops = table[:, np.argsort(table[0], kind="stable")]
        offsets = self._cell_starts[rows] - self._batch_starts[rows]
        return self._grouped(rows, offsets + starts, offsets + stops)

    def segments(self, breaks: Ints) -> list[list[int]]:
        """For each batch: the lengths of its segments. A row's padding is one of its own."""
        rows = self._rows_of(breaks)
        columns = np.minimum(breaks - self.token_starts[rows], self.visible[rows])
        starts = self._cell_starts
        edges = np.unique(
            np.concatenate([starts, starts[:-1] + self.visible, starts[rows] + columns])
        )
        return _cut(np.diff(edges).tolist(), edges.searchsorted(starts[self.edges]))

    def by_batch(self, values: Ints) -> list[list[int]]:
        return _cut(values.tolist(), self.edges)

    def _rows_of(self, tokens: Ints) -> Ints:
        return self.token_starts.searchsorted(tokens, "right") - 1

    def _grouped(self, rows: Ints, *columns: Ints) -> list[list[list[int]]]:
        if not len(rows):
            return [[]] * len(self.widths)
        return _cut(np.stack(columns, axis=1).tolist(), rows.searchsorted(self.edges))


def _cut(items: list[Any], edges: Ints) -> list[list[Any]]:
    return [items[first:stop] for first, stop in itertools.pairwise(edges.tolist())]


def _joined(rows: NDArray[Any], lengths: Sequence[int]) -> NDArray[Any]:
    """The starts of rows, as one."""
    return np.concatenate([row[:length] for row, length in zip(rows, lengths, strict=True)])[None]
