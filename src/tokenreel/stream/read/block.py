"""One rank's rows for consecutive steps: what a stream gives, and what crosses the wire."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import NO_STRETCHES, NONE, Ints, starts_of
from tokenreel.order.timeline import Cursor
from tokenreel.stream.plan.plan import Pin

ROW_BYTES = 64  # what a row's other columns count as, beside its tokens


class StepColumns(NamedTuple):
    """What there is one of for each step."""

    first: int  # the first one's number
    cursors: Sequence[Cursor]  # (steps + 1,) where each starts, then where the run goes on
    rows: Ints  # (steps,) how many rows each has


class RowColumns(NamedTuple):
    """What there is one of for each row. The last three are empty unless rows are documents."""

    sources: Ints  # (rows,) indexes into the plan's pins
    ids: Ints  # (rows,)
    lengths: Ints  # (rows,)
    documents: Ints = NONE  # (rows,) each one's number in its source
    window_starts: Ints = NONE  # (rows,) in that document
    crop_offsets: Ints = NONE  # (rows,) in that window

    def part(self, first: int, stop: int) -> "RowColumns":
        return RowColumns._make(column[first:stop] for column in self)


class TokenColumns(NamedTuple):
    """The rows' tokens end to end, with marks that count along them. No mark leaves its row.

    `loss_gaps` is the one loss mask: every token is a target, except a row's first and those in a
    gap. With documents that start at 0 and 3, of which the second is quarantined:

    >>> ids = np.array([7, 8, 9, 0, 0])
    >>> TokenColumns.marked(ids, np.array([0, 3]), np.array([[3, 5]])).loss_gaps.tolist()
    [[0, 1], [3, 5]]
    """

    ids: NDArray[Any]  # (tokens,) as narrow as they are stored; empty until they are read
    breaks: Ints  # (segments,) with `document_mask`: the tokens that start a row or a document
    quarantined: Ints  # (stretches, 2): start, stop. Their ids are zero.
    untrained: Ints  # (stretches, 2) what stored masks leave out: inputs as usual, but not targets
    repetitive: Ints  # (stretches, 2) likewise, the rows that `mask_repeats` leaves out
    loss_gaps: Ints  # (gaps, 2): start, stop

    @classmethod
    def marked(
        cls,
        ids: NDArray[Any] = NONE,
        breaks: Ints = NONE,
        quarantined: Ints = NO_STRETCHES,
        untrained: Ints = NO_STRETCHES,
        repetitive: Ints = NO_STRETCHES,
    ) -> "TokenColumns":
        """With the loss mask that the marks add up to."""
        firsts = breaks[:, None] + np.arange(2)
        marks = quarantined, untrained, repetitive
        return cls(ids, breaks, *marks, _union(firsts, *marks))

    def part(self, start: int, stop: int) -> "TokenColumns":
        """Those of some whole rows, counted from `start`."""
        breaks = self.breaks
        if len(breaks):
            breaks = breaks[slice(*breaks.searchsorted([start, stop]))] - start
        marks = self.quarantined, self.untrained, self.repetitive, self.loss_gaps
        inside = (stretches_in(stretches, start, stop) for stretches in marks)
        return TokenColumns(self.ids[start:stop], breaks, *inside)


class RowBlock(NamedTuple):
    """One rank's rows for consecutive steps of one shape, unpadded, as columns."""

    steps: StepColumns
    rows: RowColumns
    tokens: TokenColumns
    pins: Sequence[Pin] = ()  # of a growing plan: the shards now relied on, if they have changed

    @property
    def nbytes(self) -> int:
        """About the memory that it takes."""
        return self.tokens.ids.nbytes + len(self.rows.ids) * ROW_BYTES

    def loss_tokens(self) -> Ints:
        """How many targets each row has."""
        lengths = self.rows.lengths
        if not len(gaps := self.tokens.loss_gaps):
            return lengths - 1
        starts = starts_of(lengths)
        rows = starts.searchsorted(gaps[:, 0], "right") - 1
        lost = gaps[:, 1] - np.maximum(gaps[:, 0], starts[rows] + 1)
        return lengths - 1 - np.bincount(rows, lost, len(lengths)).astype(np.int64)

    def split(self, steps: int) -> Iterator["RowBlock"]:
        """As blocks of this many steps."""
        count = len(self.steps.rows)
        step_edges = [*range(0, count, steps), count]
        row_edges = starts_of(self.steps.rows)[step_edges]
        token_edges = starts_of(self.rows.lengths)[row_edges]
        edges = zip(step_edges, row_edges.tolist(), token_edges.tolist(), strict=True)
        for (step, row, token), (next_step, next_row, next_token) in itertools.pairwise(edges):
            some = StepColumns(
                first=self.steps.first + step,
                cursors=self.steps.cursors[step : next_step + 1],
                rows=self.steps.rows[step:next_step],
            )
            rows = self.rows.part(row, next_row)
            yield RowBlock(some, rows, self.tokens.part(token, next_token), self.pins)


def stretches_in(stretches: Ints, start: int, stop: int) -> Ints:
    """Those that begin from `start` up to `stop`, counted from `start`."""
    if not len(stretches):
        return stretches
    return stretches[slice(*stretches[:, 0].searchsorted([start, stop]))] - start


def fill(tokens: NDArray[Any], stretches: Ints, value: int) -> None:
    for start, stop in stretches.tolist():
        tokens[start:stop] = value


def _union(*marks: Ints) -> Ints:
    """Stretches that overlap are joined. Those that only touch may be in two rows, so are not."""
    used = [stretches for stretches in marks if len(stretches)]
    if len(used) <= 1:
        return used[0] if used else NO_STRETCHES
    stretches = np.concatenate(used)
    starts, stops = stretches[np.argsort(stretches[:, 0], kind="stable")].T
    reach = np.maximum.accumulate(stops)
    apart = np.flatnonzero(starts[1:] >= reach[:-1])
    return np.stack([starts[np.append(0, apart + 1)], reach[np.append(apart, -1)]], axis=1)
