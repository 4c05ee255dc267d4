"""What a run will read, worked out without reading a token."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tokenreel.arrays import Ints, ceil_div, ranges, starts_of
from tokenreel.errors import require
from tokenreel.order.mixture import MAX_POSITION
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.plan.ordering import Ordering, make_timeline
from tokenreel.stream.read.collate import input_lengths
from tokenreel.stream.read.outline import outline
from tokenreel.stream.select.share import Share
from tokenreel.stream.select.steps import Selection, select
from tokenreel.stream.settings import MAX_BATCH_ROWS, Settings
from tokenreel.values import Value

_ROWS_AT_ONCE = 65_536
_MOST_ROWS_COUNTED = 2**22  # a few seconds
_SAMPLED_PLACES = 256
_MOST_ROWS_SERVED = 2**25  # that must be gone through; under a minute
_MOST_POSITIONS_SERVED = 2**39  # so that its tokens fit in 64 bits


class SourceForecast(Value, frozen=True):
    """What a run will read of one source."""

    rows: int = 0  # delivered
    tokens: int = 0  # delivered as inputs, without padding
    passes: float = 0.0  # rows delivered, over the rows of one pass
    runs_out_at_step: int | None = None  # that of its last row before it repeats or is exhausted
    remainder_tokens: int = 0  # at its end, too few for a row
    loss_tokens: int = 0  # the targets of those rows


class Forecast(Value, frozen=True):
    """What a run will read."""

    steps: int = 0
    rows: int = 0
    tokens: int = 0
    dropped_rows: int = 0  # skipped at the ends of epochs
    skipped_steps: int = 0
    padding_tokens: int = 0  # in rows; filler rows are not counted
    unbucketed_padding_tokens: int | None = None  # what it would be without `bucket_steps`
    sources: dict[str, SourceForecast] = {}
    loss_tokens: int = 0
    loss_notes: tuple[str, ...] = ()  # why `loss_tokens` is not exact, if it is not


class ForecastQuery(Value, frozen=True):
    """The arguments of `forecast`, for a server."""

    max_steps: int | None = None
    world_size: int = 1
    micro_batch_size: int | None = None


class _Batching(NamedTuple):
    world_size: int
    micro_batch_size: int


@dataclasses.dataclass
class _Tally:
    rows: Ints  # (sources,)
    tokens: Ints  # (sources,)
    padding: int = 0
    runs_out: dict[int, int] = dataclasses.field(default_factory=dict)  # the step, by source


def epoch_rows(bound: BoundPlan, epoch: int, max_steps: int | None) -> Iterator[tuple[Ints, Ints]]:
    """The sources and ids of the rows that an epoch delivers, in order, many at a time."""
    steps = bound.ordering.epoch_steps(epoch, max_steps)
    return ((rows.sources, rows.ids) for _, _, rows in _selections(bound, steps))


def forecast(
    bound: BoundPlan,
    max_steps: int | None,
    world_size: int = 1,
    micro_batch_size: int | None = None,
) -> Forecast:
    """Forecast `max_steps` steps, or else the whole run if it ends, or else one epoch."""
    require(
        not bound.plan.growing,
        "the build is not finished, so its sizes are unknown. Ask when it is.",
    )
    bound.check_conversations()
    settings = bound.settings
    ordering = bound.ordering
    timeline = ordering.timeline
    steps = _steps(bound, max_steps)
    skipped = len(steps) - sum(map(len, timeline.delivered(steps)))
    Share(0, world_size).check(timeline.batch_size(max(len(steps) - 1, 0)), micro_batch_size)
    batching = _Batching(world_size, micro_batch_size or MAX_BATCH_ROWS)

    full_rows = LAYOUTS[settings.layout].full_rows
    tally = _reckon(ordering, steps) if full_rows else _walk(bound, steps, batching)
    runs_out = _runs_out_as_drawn(ordering, steps)
    unbucketed = None
    if settings.bucket_steps:
        runs_out = runs_out if skipped else tally.runs_out  # rows do not come as drawn
        plan = replace(bound.plan, settings=replace(settings, bucket_steps=0))
        unbucketed = _walk(dataclasses.replace(bound, plan=plan), steps, batching).padding
    targets, notes = _targets(bound, steps, tally)
    whole_rows = (
        tally.tokens / settings.max_seq_len if settings.max_seq_len else tally.rows
    ).tolist()
    sources = {
        source.pin.name: SourceForecast(
            rows=int(tally.rows[i]),
            tokens=int(tally.tokens[i]),
            passes=ordering.blend.passes.done(i, whole_rows[i]),
            runs_out_at_step=runs_out.get(i),
            remainder_tokens=source.layout.remainder_tokens,
            loss_tokens=int(targets[i]),
        )
        for i, source in enumerate(bound.sources)
    }
    return Forecast(
        steps=len(steps),
        rows=int(tally.rows.sum()),
        tokens=int(tally.tokens.sum()),
        dropped_rows=_dropped_rows(ordering, steps),
        skipped_steps=skipped,
        padding_tokens=tally.padding,
        unbucketed_padding_tokens=unbucketed,
        sources=sources,
        loss_tokens=int(targets.sum()),
        loss_notes=tuple(notes),
    )


def answer_forecast(bound: BoundPlan, query: ForecastQuery) -> Forecast:
    """A server's threads are shared, so it goes through only so many rows."""
    timeline = bound.ordering.timeline
    if not bound.plan.growing:
        steps = _steps(bound, query.max_steps)
        if LAYOUTS[bound.settings.layout].full_rows:
            rows = _dropped_rows(bound.ordering, steps)
        else:
            rows = timeline.rows(steps)
        require(
            rows <= _MOST_ROWS_SERVED and _reached(bound.ordering, steps) < _MOST_POSITIONS_SERVED,
            "that run is too long for a server to forecast. Give fewer steps, or the dataset's "
            "folder or URL in place of --server.",
        )
    return forecast(bound, query.max_steps, query.world_size, query.micro_batch_size)


def _steps(bound: BoundPlan, max_steps: int | None) -> range:
    timeline = bound.ordering.timeline
    if max_steps is None:
        max_steps = timeline.steps if timeline.end < MAX_POSITION else len(timeline.epoch_steps(0))
    return range(min(max_steps, timeline.steps))


def _selections(bound: BoundPlan, steps: range) -> Iterator[Selection]:
    """The delivered rows of `steps` for all ranks together, many steps at a time."""
    timeline = bound.ordering.timeline
    group = max(bound.settings.bucket_steps, 1)
    for run in timeline.delivered(steps):
        count = max(_ROWS_AT_ONCE // (timeline.batch_size(run.start) * group), 1) * group
        for first in range(0, len(run), count):
            yield select(bound, bound.settings.seed, run[first : first + count], Share())


def _reached(ordering: Ordering, steps: range) -> int:
    """The position at which the run's first steps end."""
    return min(ordering.timeline.start(len(steps)), ordering.timeline.end)


def _runs_out_as_drawn(ordering: Ordering, steps: range) -> dict[int, int]:
    reached = _reached(ordering, steps)
    return {
        source: ordering.timeline.step_from(position + 1) - 1
        for source, position in enumerate(ordering.last_fresh_positions().tolist())
        if position < reached
    }


def _dropped_rows(ordering: Ordering, steps: range) -> int:
    plan = ordering.plan
    if plan.settings.epoch_end != "drop":
        return 0
    unskipped = [replace(phase, skip_to=0) for phase in plan.phases]
    whole = make_timeline(plan.settings, unskipped, ordering.timeline.epochs)
    group = whole.group(len(steps))  # the steps may end inside one
    before = range(group.start)
    return whole.rows_before(_reached(ordering, before)) - whole.rows(before)


def _reckon(ordering: Ordering, steps: range) -> _Tally:
    """Rows are all alike, so this is arithmetic. Only the dropped ones are gone through."""
    timeline = ordering.timeline
    tally = _Tally(np.zeros_like(ordering.sizes), np.zeros_like(ordering.sizes, object))

    def counts(positions: range) -> Ints:
        return ordering.counts(positions.stop) - ordering.counts(positions.start)

    for run in timeline.delivered(steps):
        rows = counts(timeline.extent(run))
        tails, length = timeline.dropped(run)
        dropped = len(tails) * length
        for first in range(0, dropped, _ROWS_AT_ONCE):
            tail, places = np.divmod(np.arange(first, min(first + _ROWS_AT_ONCE, dropped)), length)
            sources, _ = ordering.rows(0, tails.start + tail * tails.step + places)
            rows -= np.bincount(sources, minlength=len(rows))
        first_group, last_group = timeline.group(run.start), timeline.group(run[-1])
        rows *= len(first_group)  # as pieces, of which the first and last groups may lack some
        rows -= counts(timeline.span(run.start)) * (run.start - first_group.start)
        rows -= counts(timeline.span(run[-1])) * (last_group.stop - run.stop)
        tally.rows += rows
        tally.tokens += rows.astype(object) * ordering.seq_len(run.start)
    return tally


def _walk(bound: BoundPlan, steps: range, batching: _Batching) -> _Tally:
    """Rows differ, so go through them all."""
    supply = bound.ordering.supply()
    tally = _Tally(np.zeros_like(supply), np.zeros_like(supply))
    for some, step_rows, rows in _selections(bound, steps):
        added = np.bincount(rows.sources, minlength=len(supply))
        left = supply - tally.rows
        for source in np.flatnonzero((left > 0) & (left <= added)).tolist():
            last = np.flatnonzero(rows.sources == source)[left[source] - 1]
            tally.runs_out[source] = some[np.cumsum(step_rows).searchsorted(last, "right")]
        lengths = input_lengths(rows.spans.row_lengths, bound.settings)
        tally.rows += added
        np.add.at(tally.tokens, rows.sources, lengths)
        tally.padding += _padding(lengths, step_rows, batching, bound.settings)
    return tally


def _targets(bound: BoundPlan, steps: range, tally: _Tally) -> tuple[Ints, list[str]]:
    """Those of each source, and what keeps them from being exact."""
    rows = tally.rows
    settings = bound.settings
    notes = []
    if settings.mask_repeats:
        notes.append("mask_repeats will remove more, which only reading the tokens can tell")
    full_rows = LAYOUTS[settings.layout].full_rows
    most = tally.tokens.astype(object) - rows * (not settings.shift)
    if full_rows and not (settings.document_mask or bound.quarantine or bound.plan.masked):
        return most, notes
    # Other layouts go through every row anyway. For full rows, that would be the only slow part.
    selections = _selections(bound, steps)
    if full_rows and rows.sum() > _MOST_ROWS_COUNTED:
        notes.append(
            "it is estimated from steps spread through the run, which is too long to count"
        )
        selections = _sample(bound, steps)
    seen = np.zeros_like(rows)  # of `most`
    targets = np.zeros_like(rows)
    for selection in selections:
        own = selection.rows
        np.add.at(seen, own.sources, own.spans.row_lengths - 1)
        np.add.at(targets, own.sources, outline(bound, settings.seed, selection).loss_tokens())
    if not full_rows:
        return targets, notes
    return np.where(seen > 0, targets.astype(object) * most // np.maximum(seen, 1), most), notes


def _sample(bound: BoundPlan, steps: range) -> Iterator[Selection]:
    """Short runs of steps at even intervals, each as long as the others."""
    largest = max(bound.ordering.shapes(0, len(steps))).rows
    places = min(_SAMPLED_PLACES, len(steps))
    length = min(ceil_div(_MOST_ROWS_COUNTED, 4 * places * largest), len(steps) // places)
    for place in range(places):
        first = len(steps) * place // places
        yield from _selections(bound, range(first, first + length))


def _padding(lengths: Ints, step_rows: Ints, batching: _Batching, settings: Settings) -> int:
    if settings.flatten:
        return 0
    world_size, micro_batch_size = batching
    shares = np.diff(step_rows[:, None] * np.arange(world_size + 1) // world_size).ravel()
    share, number = ranges(np.zeros_like(shares), ceil_div(shares, micro_batch_size))
    firsts = starts_of(shares)[share] + number * micro_batch_size  # each batch's first row
    widths = LAYOUTS[settings.layout].batch_widths(np.maximum.reduceat(lengths, firsts), settings)
    return int((widths * np.diff(firsts, append=len(lengths))).sum() - lengths.sum())
