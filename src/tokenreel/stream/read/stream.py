"""The pure function: a rank's rows from a cursor on, as blocks. Servers and loaders both run it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenreel.arrays import ceil_div
from tokenreel.errors import UnavailableError, require
from tokenreel.order.timeline import Cursor
from tokenreel.stream.bound import Binder, BoundPlan
from tokenreel.stream.plan.following import progress
from tokenreel.stream.plan.ordering import Shape
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.read.block import ROW_BYTES, RowBlock
from tokenreel.stream.read.outline import filled, outline
from tokenreel.stream.read.readahead import ReadAhead, Unread
from tokenreel.stream.read.traffic import worth_caching
from tokenreel.stream.select.share import MAX_STEP_TOKENS, Share
from tokenreel.stream.select.steps import Draw, Selection
from tokenreel.stream.settings import MAX_BATCH_ROWS

_MOST_WHOLE_TOKENS = 64 * MAX_STEP_TOKENS
_SHARE_TOKENS = 2**22  # few, since a server may be asked for many whole steps at once
MOST_BLOCK_STEPS = 256
# The order costs little for a row but much for a call, so it is drawn for many blocks at once.
_DRAWN_BLOCKS = 16
_DRAWN_ROWS = range(64, 16_384)


class Portion(NamedTuple):
    """The most that a block may hold. It always has at least one step."""

    size: int  # in bytes
    steps: int = MOST_BLOCK_STEPS
    under_way: int = 1  # how many such blocks a client may have asked a server for


ONE_STEP = Portion(0)
Portions = Callable[[], Portion]  # asked again for each block


class Request(NamedTuple):
    """All that determines a rank's rows."""

    dataset: str
    plan: Plan
    cursor: Cursor
    share: Share
    max_steps: int | None = None  # the stream ends before this step


class Waiting(NamedTuple):
    """The next step is not to be had yet. Ask again after a pause."""

    reason: str
    working: bool = False  # it is being worked for, and asking elsewhere would not help


def stream(binder: Binder, request: Request, portions: Portions) -> Iterator[RowBlock | Waiting]:
    """Every step from the cursor on, across epochs. The first block is one step, to come soon.

    Nothing here holds on to a block that it has given, since a server has thousands of streams.
    """
    dataset, plan, cursor, share, max_steps = request
    pins = plan.pins
    while True:  # once for each state of a growing dataset
        bound = binder.bind(dataset, plan)
        bound.check_has(pins)
        bound.check_conversations()
        pins = bound.plan.pins
        steps = _ready_steps(bound, cursor, share, max_steps)
        blocks = read_steps(bound, cursor.seed, steps or range(0), share, portions)
        if plan.growing:
            yield from map(
                functools.partial(RowBlock._replace, pins=pins), itertools.islice(blocks, 1)
            )
        yield from blocks
        if steps:
            timeline = bound.ordering.timeline
            cursor = timeline.cursor(cursor.seed, timeline.unskipped(steps.stop))
        if steps is not None and bound.ordering.ended_by(steps.stop, max_steps):
            return
        while bound.is_current():
            yield Waiting(progress(bound.ordering, bound.snapshots))


def read_steps(
    bound: BoundPlan, seed: int, steps: range, share: Share, portions: Portions
) -> Iterator[RowBlock]:
    """No block crosses a skip or a change of batch size or length."""
    unread = _unread(bound, seed, steps, share, portions)
    fill = functools.partial(filled, settings=bound.settings)
    return itertools.starmap(
        fill, ReadAhead(bound.array, unread, worth_caching(bound, steps, share))
    )


def largest_step_bytes(binder: Binder, request: Request) -> int:
    """About the most that a block needs for one of a stream's steps."""
    bound = binder.bind(request.dataset, request.plan)
    first = (_ready_steps(bound, request.cursor, request.share, request.max_steps) or range(1))[0]
    shapes = bound.ordering.shapes(first, request.max_steps)
    return max(_step_bytes(bound, request.share, shape) for shape in shapes)


def _step_bytes(bound: BoundPlan, share: Share, shape: Shape) -> int:
    row = shape.width * bound.array.dtype.itemsize + ROW_BYTES
    return ceil_div(shape.rows, share.world_size) * row


def read_whole_steps(bound: BoundPlan, steps: range) -> Iterator[RowBlock]:
    """The rows of all ranks. Large steps come in several shares, one share after another."""
    largest, width = bound.ordering.largest(steps.start, steps.stop)
    tokens = largest * width
    require(
        tokens <= _MOST_WHOLE_TOKENS,
        f"this reads whole steps, which can have up to {_MOST_WHOLE_TOKENS:,} tokens.",
    )
    shares = min(ceil_div(tokens, _SHARE_TOKENS), largest)
    for rank in range(shares):
        share = Share(rank, shares)
        yield from read_steps(bound, bound.settings.seed, steps, share, lambda: Portion(2**22))


def _ready_steps(
    bound: BoundPlan, cursor: Cursor, share: Share, max_steps: int | None
) -> range | None:
    """The steps from a cursor on that can be read now. None if its place is not built yet."""
    ordering = bound.ordering
    try:
        first = ordering.step_at(cursor)
    except UnavailableError:
        return None
    for shape in ordering.shapes(first, max_steps):
        share.check_readable(shape)
    stop = ordering.ready_steps if max_steps is None else min(ordering.ready_steps, max_steps)
    return range(first, max(first, stop))


def _unread(
    bound: BoundPlan, seed: int, steps: range, share: Share, portions: Portions
) -> Iterator[Unread]:
    timeline = bound.ordering.timeline
    for run in timeline.delivered(steps):
        batch_size = timeline.batch_size(run.start)
        size = _step_bytes(
            bound, share, Shape(batch_size, bound.ordering.settings_at(run.start).width)
        )
        draw = None
        while run:
            portion = ONE_STEP if run.start == steps.start else portions()
            count = max(min(portion.size // size, portion.steps, MOST_BLOCK_STEPS, len(run)), 1)
            if not draw or run[count - 1] not in draw.steps:
                drawn = run[: _steps_to_draw(bound, share, batch_size, count)]
                draw = Draw.of(bound, seed, drawn, share)
            yield _outlined(bound, seed, draw.selection(bound, seed, run[:count]))
            run = run[count:]


def _steps_to_draw(bound: BoundPlan, share: Share, batch_size: int, block_steps: int) -> int:
    step_rows = ceil_div(batch_size, share.world_size)
    rows = min(max(block_steps * step_rows * _DRAWN_BLOCKS, _DRAWN_ROWS.start), _DRAWN_ROWS.stop)
    steps = rows // step_rows
    if bound.settings.bucket_steps:  # this sorts the rows of all ranks
        steps = min(steps, block_steps * 4, MAX_BATCH_ROWS // batch_size)
    return max(steps, block_steps)


def _outlined(bound: BoundPlan, seed: int, selection: Selection) -> Unread:
    spans = selection.rows.spans
    return Unread(outline(bound, seed, selection), spans.starts, spans.lengths)
