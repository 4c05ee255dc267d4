"""Lays a block's rows out as batches. That is cheapest when worked out for all of them at once."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import NO_STRETCHES, Ints, starts_of
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.settings import Settings

_FILLER_INPUTS = 2  # a row with nothing to attend to would give NaN


class Masks(NamedTuple):
    """What is done to a batch's cells, which count along its rows, end to end."""

    blanked: Ints = NO_STRETCHES  # (stretches, 2) inputs that become `pad_id`
    loss_gaps: Ints = NO_STRETCHES  # (gaps, 2) targets that are ignored
    padding: Ints | None = None  # (stretches, 2) what `attention_mask` hides, if there is one
    segments: Ints | None = None  # (segments,) with `document_mask`: lengths that cover all cells


class NarrowBatch(NamedTuple):
    """A batch in its final shape, but with narrow tokens, and its masks not yet applied."""

    inputs: NDArray[Any]  # (rows, width)
    targets: NDArray[Any]  # (rows, width); without `shift`, the same array
    masks: Masks


class Collator:
    """The batches of a block: batch i has its rows from `edges[i]` up to `edges[i + 1]`.

    A batch with no rows gets one filler row.
    """

    def __init__(self, block: RowBlock, edges: Ints, settings: Settings) -> None:
        self.loss_tokens: list[int] = np.diff(starts_of(block.loss_tokens())[edges]).tolist()
        self.token_edges: list[int] = starts_of(block.rows.lengths)[edges].tolist()
        self.settings = settings
        self.edges = edges
        self._block = block

    @functools.cached_property
    def masks(self) -> list[Masks]:
        return self._grid.masks if self._grid else [Masks()] * len(self.loss_tokens)

    @property
    def stackable(self) -> bool:
        """Whether several batches, laid out as one, are just their rows in turn."""
        ragged = self.settings.flatten or LAYOUTS[self.settings.layout].single_documents
        return not (ragged or self._has_filler)

    def stacked(self, batches: int) -> "Collator":
        """With each so many batches as one."""
        edges = np.append(self.edges[:-1:batches], self.edges[-1])
        return Collator(self._block, edges, self.settings)

    def narrow(self, batch: int) -> NarrowBatch:
        settings = self.settings
        ids = self._block.tokens.ids[self.token_edges[batch] : self.token_edges[batch + 1]]
        grid = self._grid
        rows = grid.padded(batch, ids) if grid else ids.reshape(-1, settings.width)
        inputs = rows[:, :-1] if settings.shift else rows
        targets = rows[:, 1:] if settings.shift else rows
        if grid and settings.flatten:
            inputs = grid.joined(batch, inputs)
            targets = grid.joined(batch, targets) if settings.shift else inputs
        return NarrowBatch(inputs, targets, self.masks[batch])

    @property
    def _has_filler(self) -> bool:
        return bool((self.edges[1:] == self.edges[:-1]).any())

    @functools.cached_property
    def _grid(self) -> "_Grid | None":
        full = LAYOUTS[self.settings.layout].full_rows and not self._has_filler
        plain = full and not len(self._block.tokens.loss_gaps)
        return None if plain else _Grid(self._block, self.edges, self.settings)


def input_lengths(lengths: Ints, settings: Settings) -> Ints:
    """How much of each row a model attends to."""
    return np.maximum(lengths - settings.shift, 1)


class _Grid:
    """Where each row lies in its batch, when rows are padded or masked. A filler has no tokens."""

    def __init__(self, block: RowBlock, edges: Ints, settings: Settings) -> None:
        layout = LAYOUTS[settings.layout]
        lengths = block.rows.lengths
        counts = np.diff(edges)
        if not counts.all():
            lengths = np.insert(lengths, edges[:-1][counts == 0], 0)
            counts = np.maximum(counts, 1)
        self._edges = starts_of(counts)  # (batches + 1,)
        self._token_starts = starts_of(lengths)  # (rows + 1,)
        filler = min(_FILLER_INPUTS, settings.seq_len)
        self._visible = np.where(lengths > 0, input_lengths(lengths, settings), filler)  # (rows,)
        widths = layout.batch_widths(np.maximum.reduceat(self._visible, self._edges[:-1]), settings)
        row_widths = np.repeat(widths, counts)
        self._cells = self._visible if settings.flatten else row_widths  # (rows,) how many
        self._cell_starts = starts_of(self._cells)  # (rows + 1,) over all batches
        self._offsets = self._within_batches(self._cell_starts, counts)  # (rows,)

        shift = int(settings.shift)
        self._token_widths = (widths + shift).tolist()
        missing = row_widths + shift - lengths
        short = np.flatnonzero(missing)
        stops = self._within_batches(self._token_starts, counts)[short] + lengths[short]
        self._holes = self._by_batch(short, np.stack([stops, missing[short]], axis=1))

        tokens = block.tokens
        no_input = self._tails(np.minimum(self._visible, lengths))
        no_target = self._tails(np.maximum(lengths - shift, 0))
        blanked = self._as_cells(no_input, self._in_rows(tokens.quarantined, 0))
        loss_gaps = self._as_cells(no_target, self._in_rows(tokens.loss_gaps, shift))
        nothing = [None] * len(counts)
        hides = not (settings.document_mask or layout.full_rows)
        padding = self._as_cells(self._tails(self._visible)) if hides else nothing
        segments = self._segments(tokens.breaks) if settings.document_mask else nothing
        self.masks = list(map(Masks, blanked, loss_gaps, padding, segments))

    def padded(self, batch: int, ids: NDArray[Any]) -> NDArray[Any]:
        """A batch's tokens as (rows, width + shift), with zeros after the short rows."""
        width = self._token_widths[batch]
        if not len(holes := self._holes[batch]):
            return ids.reshape(-1, width)
        zeros = np.zeros(width, ids.dtype)
        parts: list[NDArray[Any]] = []
        start = 0
        for stop, missing in holes.tolist():
            parts += ids[start:stop], zeros[:missing]
            start = stop
        return np.concatenate([*parts, ids[start:]]).reshape(-1, width)

    def joined(self, batch: int, rows: NDArray[Any]) -> NDArray[Any]:
        """A batch's rows as one, without their padding."""
        lengths = self._visible_by_batch[batch].tolist()
        return np.concatenate([row[:n] for row, n in zip(rows, lengths, strict=True)])[None]

    @functools.cached_property
    def _visible_by_batch(self) -> list[Ints]:
        return _cut(self._visible, self._edges)

    def _within_batches(self, starts: Ints, counts: Ints) -> Ints:
        """The starts of rows, each counted from its own batch's start."""
        return starts[:-1] - np.repeat(starts[self._edges[:-1]], counts)

    def _tails(self, starts: Ints) -> Ints:
        """The stretch from a column to the end, in each row: as (3, stretches), row first."""
        rows = np.flatnonzero(starts < self._cells)
        return np.array([rows, starts[rows], self._cells[rows]])

    def _in_rows(self, stretches: Ints, shift: int) -> Ints:
        """Stretches of tokens as stretches of columns, moved left by `shift`: as `_tails` gives."""
        rows = self._rows_of(stretches[:, 0])
        starts, stops = stretches.T - (self._token_starts[rows] + shift)
        return np.array([rows, np.maximum(starts, 0), np.minimum(stops, self._cells[rows])])

    def _as_cells(self, *stretches: Ints) -> list[Ints]:
        """For each batch: the stretches in its rows, as its own cells."""
        table = np.concatenate(stretches, axis=1)
        if sum(part.size > 0 for part in stretches) > 1:
            table = table[:, np.argsort(table[0], kind="stable")]
        rows = table[0]
        return self._by_batch(rows, (table[1:] + self._offsets[rows]).T)

    def _segments(self, breaks: Ints) -> list[Ints]:
        """For each batch: the lengths of its segments. A row's padding is one of its own."""
        rows = self._rows_of(breaks)
        columns = np.minimum(breaks - self._token_starts[rows], self._visible[rows])
        starts = self._cell_starts
        edges = np.concatenate([starts, starts[:-1] + self._visible, starts[rows] + columns])
        edges.sort(kind="stable")  # three sorted runs, which this merges
        edges = edges[np.diff(edges, prepend=-1) > 0]
        return _cut(np.diff(edges), edges.searchsorted(starts[self._edges]))

    def _rows_of(self, tokens: Ints) -> Ints:
        return self._token_starts.searchsorted(tokens, "right") - 1

    def _by_batch(self, rows: Ints, items: Ints) -> list[Ints]:
        if not len(rows):
            return [items] * (len(self._edges) - 1)
        return _cut(items, rows.searchsorted(self._edges))


def _cut(items: Ints, edges: Ints) -> list[Ints]:
    return [items[first:stop] for first, stop in itertools.pairwise(edges.tolist())]
