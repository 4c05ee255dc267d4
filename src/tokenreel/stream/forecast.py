"""What a run will read, worked out from the plan and the indexes alone."""

import copy
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from tokenreel.errors import UsageError
from tokenreel.order.mixture import MAX_POSITION
from tokenreel.store.array import Ints, ranges, starts_of
from tokenreel.stream.collate import input_lengths, padded_width
from tokenreel.stream.ordering import Ordering
from tokenreel.stream.selection import Selection, Selector, Share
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
    padding_tokens: int  # in rows; filler rows are not counted
    unbucketed_padding_tokens: int | None  # what it would be without `bucket_steps`
    sources: dict[str, SourceForecast]


def _selections(selector: Selector, seed: int, steps: range) -> Iterator[Selection]:
    """The rows of `steps` for all ranks together, a block of steps at a time."""
    settings = selector.plan.settings
    group = max(settings.bucket_steps, 1)
    block = max(_BLOCK_ROWS // (settings.global_batch_size * group), 1) * group
    for first in range(0, len(steps), block):
        yield selector.select(seed, steps[first : first + block], Share())


def epoch_rows(
    selector: Selector, epoch: int, max_steps: int | None
) -> Iterator[tuple[Ints, Ints]]:
    """The sources and ids of the rows that an epoch delivers, in order, a block at a time."""
    steps = selector.ordering.epoch_steps(epoch, max_steps)
    blocks = _selections(selector, selector.plan.settings.seed, steps)
    return ((block.sources, block.ids) for block in blocks)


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
    batching = world_size, Share(0, world_size).micro_batch(timeline.batch_size, micro_batch_size)
    if max_steps is None:
        max_steps = timeline.steps if timeline.end < MAX_POSITION else len(timeline.epoch_steps(0))
    steps = range(min(max_steps, timeline.steps))
    reached = min(timeline.start(len(steps)), timeline.end)

    supply = np.minimum(ordering.sizes.astype(object) * (settings.max_passes or 1), MAX_POSITION)
    supply = supply.astype(np.int64)
    last_rows = ordering.blend.positions(supply - 1).tolist()
    ends = [timeline.step_from(row + 1) - 1 if row < reached else -1 for row in last_rows]
    if settings.layout == "packed":
        rows = _delivered(ordering, steps)
        tokens, padding = rows.astype(object) * settings.seq_len, 0
    else:
        rows, tokens, padding, filled = _walk(selector, steps, batching, supply)
    if settings.bucket_steps:
        ends, plain_order = filled.tolist(), copy.copy(selector)  # rows do not come as drawn
        plain_order.plan = replace(plan, settings=replace(settings, bucket_steps=0))
        unbucketed = _walk(plain_order, steps, batching, supply)[2]
    sources = {}
    for i, pin in enumerate(plan.pins):
        remainder = pin.tokens - settings.shift - pin.rows * settings.seq_len
        sources[pin.name] = SourceForecast(
            rows=int(rows[i]),
            tokens=int(tokens[i]),
            passes=int(rows[i]) / int(ordering.sizes[i]),
            runs_out_at_step=None if ends[i] < 0 or settings.row_ids else ends[i],
            remainder_tokens=remainder if settings.layout == "packed" else 0,
        )
    delivered = int(rows.sum())
    return Forecast(
        len(steps), delivered, int(tokens.sum()), reached - delivered, padding, unbucketed, sources
    )


def _delivered(ordering: Ordering, steps: range) -> Ints:
    """Each source's rows in the run's first steps. Only the dropped ones are gone through."""
    timeline = ordering.timeline
    stop = timeline.span(steps[-1]).stop if steps else 0
    rows = ordering.counts(stop)
    tail = timeline.epoch_rows % timeline.batch_size
    if timeline.epoch_end == "drop" and tail:
        dropped = max(stop - 1, 0) // timeline.epoch_rows * tail
        for first in range(0, dropped, _BLOCK_ROWS):
            epochs, places = np.divmod(np.arange(first, min(first + _BLOCK_ROWS, dropped)), tail)
            sources, _ = ordering.rows(0, (epochs + 1) * timeline.epoch_rows - tail + places)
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
    filled, step = np.full(count, -1), 0
    for selection in _selections(selector, settings.seed, steps):
        lengths = input_lengths(selection.lengths, settings)
        added = np.bincount(selection.sources, minlength=count)
        for source in np.flatnonzero((rows < supply) & (supply <= rows + added)):
            row = np.flatnonzero(selection.sources == source)[supply[source] - rows[source] - 1]
            filled[source] = step + np.cumsum(selection.step_rows).searchsorted(row, "right")
        rows, step = rows + added, step + len(selection.step_rows)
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
