"""What a run will read, worked out from the plan and the indexes alone."""

import copy
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from tokenreel.arrays import Ints, ranges, starts_of
from tokenreel.errors import UsageError
from tokenreel.order.mixture import MAX_POSITION
from tokenreel.stream.collate import input_lengths, padded_width
from tokenreel.stream.plan.ordering import Ordering, make_timeline
from tokenreel.stream.selection import Selection, Selector, Share
from tokenreel.stream.settings import MAX_BATCH_ROWS
from tokenreel.values import Value

_BLOCK_ROWS = 65_536


class SourceForecast(Value, frozen=True):
    rows: int  # delivered
    tokens: int  # delivered as inputs, without padding
    passes: float  # rows delivered, over the rows of one pass
    runs_out_at_step: int | None  # the step with its last row before it repeats or is exhausted
    remainder_tokens: int  # at its end, too few for a row


class Forecast(Value, frozen=True):
    steps: int
    rows: int
    tokens: int
    dropped_rows: int  # skipped at the ends of epochs
    skipped_steps: int
    padding_tokens: int  # in rows; filler rows are not counted
    unbucketed_padding_tokens: int | None  # what it would be without `bucket_steps`
    sources: dict[str, SourceForecast]


def _selections(selector: Selector, steps: range) -> Iterator[tuple[range, Selection]]:
    """The delivered rows of `steps` for all ranks together, a block of steps at a time."""
    settings, timeline = selector.plan.settings, selector.ordering.timeline
    group = max(settings.bucket_steps, 1)
    for run in timeline.delivered(steps):
        block = max(_BLOCK_ROWS // (timeline.batch_size(run.start) * group), 1) * group
        for first in range(0, len(run), block):
            some = run[first : first + block]
            yield some, selector.select(settings.seed, some, Share())


def epoch_rows(
    selector: Selector, epoch: int, max_steps: int | None
) -> Iterator[tuple[Ints, Ints]]:
    """The sources and ids of the rows that an epoch delivers, in order, a block at a time."""
    steps = selector.ordering.epoch_steps(epoch, max_steps)
    return ((block.sources, block.ids) for _, block in _selections(selector, steps))


def forecast(
    selector: Selector,
    max_steps: int | None,
    world_size: int = 1,
    micro_batch_size: int | None = None,
) -> Forecast:
    """Forecast `max_steps` steps, or else the whole run if it ends, or else one epoch."""
    plan, ordering, settings = selector.plan, selector.ordering, selector.plan.settings
    if plan.growing:
        raise UsageError("the build is not finished, so its sizes are unknown. Ask when it is.")
    timeline, unbucketed = ordering.timeline, None
    batching = world_size, micro_batch_size or MAX_BATCH_ROWS
    if max_steps is None:
        max_steps = timeline.steps if timeline.end < MAX_POSITION else len(timeline.epoch_steps(0))
    steps = range(min(max_steps, timeline.steps))
    reached = min(timeline.start(len(steps)), timeline.end)

    Share(0, world_size).micro_batch(timeline.batch_size(max(len(steps) - 1, 0)), micro_batch_size)
    runs = list(timeline.delivered(steps))
    skipped = len(steps) - sum(map(len, runs))

    passes, everyone = ordering.blend.passes, np.arange(len(plan.pins))
    supply = np.array([passes.draws_in(i, settings.max_passes or 1) for i in range(len(everyone))])
    last_rows = ordering.blend.positions(everyone, supply - 1).tolist()
    ends = [timeline.step_from(row + 1) - 1 if row < reached else -1 for row in last_rows]
    if settings.layout == "packed":
        rows = sum((_delivered(ordering, run) for run in runs), np.zeros_like(everyone))
        tokens, padding = rows.astype(object) * settings.seq_len, 0
    else:
        rows, tokens, padding, filled = _walk(selector, steps, batching, supply)
    if settings.bucket_steps:
        ends = ends if skipped else filled.tolist()  # rows do not come as drawn
        plain_order = copy.copy(selector)
        plain_order.plan = replace(plan, settings=replace(settings, bucket_steps=0))
        unbucketed = _walk(plain_order, steps, batching, supply)[2]
    sources = {}
    for i, pin in enumerate(plan.pins):
        remainder = pin.tokens - settings.shift - pin.rows * settings.seq_len
        sources[pin.name] = SourceForecast(
            rows=int(rows[i]),
            tokens=int(tokens[i]),
            passes=passes.done(i, int(rows[i])),
            runs_out_at_step=None if ends[i] < 0 or settings.row_ids else ends[i],
            remainder_tokens=remainder if settings.layout == "packed" else 0,
        )
    whole = make_timeline(settings, [replace(p, skip_to=0) for p in plan.phases], timeline.epochs)
    dropped = reached - whole.rows(steps) if settings.epoch_end == "drop" else 0
    totals = len(steps), int(rows.sum()), int(tokens.sum())
    return Forecast(*totals, dropped, skipped, padding, unbucketed, sources)


def _delivered(ordering: Ordering, run: range) -> Ints:
    """Each source's rows in a run of steps. Only the dropped ones are gone through."""
    extent, (tails, length) = ordering.timeline.extent(run), ordering.timeline.dropped(run)
    rows = ordering.counts(extent.stop) - ordering.counts(extent.start)
    dropped = len(tails) * length
    for first in range(0, dropped, _BLOCK_ROWS):
        tail, places = np.divmod(np.arange(first, min(first + _BLOCK_ROWS, dropped)), length)
        sources, _ = ordering.rows(0, tails.start + tail * tails.step + places)
        rows = rows - np.bincount(sources, minlength=len(rows))
    return rows


def _walk(
    selector: Selector, steps: range, batching: tuple[int, int], supply: Ints
) -> tuple[Ints, Ints, int, Ints]:
    """Rows vary in length, so go through them all.

    Gives rows and tokens by source, the padding, and the step in which each source has delivered
    `supply` rows, or -1.
    """
    settings, count = selector.plan.settings, len(selector.plan.pins)
    rows, tokens, padding = np.zeros(count, np.int64), np.zeros(count, np.int64), 0
    filled = np.full(count, -1)
    for some, selection in _selections(selector, steps):
        lengths = input_lengths(selection.lengths, settings)
        added = np.bincount(selection.sources, minlength=count)
        for source in np.flatnonzero((rows < supply) & (supply <= rows + added)):
            row = np.flatnonzero(selection.sources == source)[supply[source] - rows[source] - 1]
            filled[source] = some[np.cumsum(selection.step_rows).searchsorted(row, "right")]
        rows = rows + added
        np.add.at(tokens, selection.sources, lengths)
        if not settings.flatten:
            firsts = _batch_starts(selection.step_rows, batching)
            widths = padded_width(np.maximum.reduceat(lengths, firsts), settings)
            padding += int((widths * np.diff(firsts, append=len(lengths))).sum() - lengths.sum())
    return rows, tokens, padding, filled


def _batch_starts(step_rows: Ints, batching: tuple[int, int]) -> Ints:
    """The first row of each batch, for a world size and a micro-batch size."""
    world_size, micro = batching
    edges = step_rows[:, None] * np.arange(world_size + 1) // world_size
    shares = np.diff(edges).ravel()
    share, number = ranges(np.zeros_like(shares), -(-shares // micro))
    starts: Ints = starts_of(shares)[share] + number * micro
    return starts
