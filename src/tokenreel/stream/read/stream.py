"""The pure function: a rank's rows from a cursor on, as blocks. Servers and loaders both run it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenreel.arrays import ceil_div, starts_of
from tokenreel.errors import UnavailableError, require
from tokenreel.order.timeline import Cursor
from tokenreel.stream.bound import Binder, BoundPlan
from tokenreel.stream.plan.following import progress
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.outline import filled, outline
from tokenreel.stream.read.readahead import ReadAhead, Unread
from tokenreel.stream.select.share import MAX_STEP_TOKENS, Share
from tokenreel.stream.select.steps import select
from tokenreel.stream.settings import MAX_BATCH_ROWS

_MOST_SHARES = 64
_MOST_BLOCK_STEPS = 256
# The order costs little for each row but much for each call, so many blocks are selected at once.
# A selected row takes memory, so where blocks are kept small, so are selections.
_MOST_SELECTED_BLOCKS = 64
_LEAST_SELECTED_ROWS = 4096
_BLOCK_BYTES_A_SELECTED_ROW = 256

BlockBytes = Callable[[], int]  # asked again as the stream goes on


class Request(NamedTuple):
    """All that determines a rank's rows."""

    dataset: str
    plan: Plan
    cursor: Cursor
    share: Share
    max_steps: int | None = None  # the stream ends before this step


class Waiting(NamedTuple):
    """The next step is not built yet. Ask again after a pause."""

    reason: str


def stream(
    binder: Binder, request: Request, block_bytes: BlockBytes
) -> Iterator[RowBlock | Waiting]:
    """Every step from the cursor on, across epochs. The first block is one step, to come soon."""
    dataset, plan, cursor, share, max_steps = request
    pins = plan.pins
    while True:  # once for each state of a growing dataset
        bound = binder.bind(dataset, plan)
        bound.check_has(pins)
        pins = bound.plan.pins
        steps = _ready_steps(bound, cursor, share, max_steps)
        news = pins if plan.growing else ()
        for block in read_steps(bound, cursor.seed, steps or range(0), share, block_bytes):
            cursor = block.steps.cursors[-1]
            yield block._replace(pins=news)
            news = ()
        if steps is not None and bound.ordering.ended_by(steps.stop, max_steps):
            return
        while bound.is_current():
            yield Waiting(progress(bound.ordering, bound.snapshots))


def read_steps(
    bound: BoundPlan, seed: int, steps: range, share: Share, block_bytes: BlockBytes
) -> Iterator[RowBlock]:
    """No block crosses a skip or a change of batch size."""
    unread = _unread(bound, seed, steps, share, block_bytes)
    return (filled(block, ids, bound.settings) for block, ids in ReadAhead(bound.array, unread))


def read_whole_steps(bound: BoundPlan, steps: range) -> Iterator[RowBlock]:
    """The rows of all ranks. Large steps come in several shares, one share after another."""
    largest = max(bound.ordering.batch_sizes(steps.start, steps.stop))
    shares = ceil_div(largest * bound.settings.width, MAX_STEP_TOKENS)
    require(
        shares <= _MOST_SHARES,
        f"this reads whole steps, which can have up to {_MOST_SHARES * MAX_STEP_TOKENS:,} tokens.",
    )
    for rank in range(shares):
        yield from read_steps(bound, bound.settings.seed, steps, Share(rank, shares), lambda: 2**22)


def _ready_steps(
    bound: BoundPlan, cursor: Cursor, share: Share, max_steps: int | None
) -> range | None:
    """The steps from a cursor on that can be read now. None if its place is not built yet."""
    ordering = bound.ordering
    try:
        first = ordering.step_at(cursor)
    except UnavailableError:
        return None
    for size in ordering.batch_sizes(first, max_steps):
        share.check_readable(bound.settings, size)
    stop = ordering.ready_steps if max_steps is None else min(ordering.ready_steps, max_steps)
    return range(first, max(first, stop))


def _unread(
    bound: BoundPlan, seed: int, steps: range, share: Share, block_bytes: BlockBytes
) -> Iterator[Unread]:
    for some, block_steps in _selections(bound, steps, share, block_bytes):
        selection = select(bound, seed, some, share)
        spans = selection.rows.spans
        span_starts = starts_of(spans.counts)
        row = 0
        for block in outline(bound, seed, selection).split(block_steps):
            next_row = row + len(block.rows.ids)
            own = slice(span_starts[row], span_starts[next_row])
            yield Unread(block, spans.starts[own], spans.lengths[own])
            row = next_row


def _selections(
    bound: BoundPlan, steps: range, share: Share, block_bytes: BlockBytes
) -> Iterator[tuple[range, int]]:
    """The steps to select at a time, which grow in number, and how many go in a block."""
    timeline = bound.ordering.timeline
    count = 1
    for run in timeline.delivered(steps):
        batch_size = timeline.batch_size(run.start)
        step_rows = ceil_div(batch_size, share.world_size)
        step_bytes = step_rows * bound.settings.width * bound.array.dtype.itemsize
        while run:
            size = block_bytes()
            block_steps = min(max(size // step_bytes, 1), _MOST_BLOCK_STEPS)
            rows = max(size // _BLOCK_BYTES_A_SELECTED_ROW, _LEAST_SELECTED_ROWS)
            blocks = min(max(rows // (block_steps * step_rows), 1), _MOST_SELECTED_BLOCKS)
            most = block_steps * blocks
            if bound.settings.bucket_steps:  # this sorts the rows of all ranks, which share that
                most = min(most, MAX_BATCH_ROWS // batch_size)
            count = min(count, most)
            yield run[:count], block_steps
            run = run[count:]
            count = max(count * 4, block_steps)
