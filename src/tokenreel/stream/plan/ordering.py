"""A plan's global order: which row of which source stands at each position. It reads no data."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tokenreel.arrays import Ints, ceil_div
from tokenreel.errors import UsageError, require
from tokenreel.order.blend import Blend, Mix
from tokenreel.order.epochs import Epochs
from tokenreel.order.keys import Keys, derive, root_key
from tokenreel.order.mixture import MAX_POSITION, Mixture
from tokenreel.order.shuffles import SHUFFLES, Blocks
from tokenreel.order.timeline import Cursor, Resize, Timeline
from tokenreel.stream.plan.plan import Phase, Plan
from tokenreel.stream.settings import MAX_LEAVING, Settings, whole_seq_len

_INVERTED_AT_ONCE = 2**16


class Shape(NamedTuple):
    """The size of a full step, over all ranks."""

    rows: int
    width: int

    @property
    def tokens(self) -> int:
        return self.rows * self.width


class Ordering:
    """The rows of a run in one sequence, mixed and shuffled, and that sequence's steps.

    `ordering_of` gives the right kind for a plan: `row_ids` and `follow` each have a subclass.
    """

    def __init__(self, plan: Plan) -> None:
        settings = plan.settings
        self.plan = plan
        self._names = tuple(plan.names)
        # A growing source may have no rows yet. `ready_steps` keeps this stand-in from being read.
        self._totals = np.maximum([pin.rows for pin in plan.pins], 1)  # (sources,)
        self.sizes = subset_sizes(self._totals.tolist(), settings.max_rows)  # (sources,)
        self._shuffle = SHUFFLES[settings.shuffle or "none"]
        self._blocks = Blocks(settings.block_rows, settings.mix_blocks)
        mixes = _mixes(plan.phases, self.sizes)
        self.blend = _blend(mixes, _most_passes(plan), settings.on_exhausted == "stop")
        self.timeline = make_timeline(settings, plan.phases, self._epochs(mixes), self.blend.end)

    @functools.cached_property
    def settled_steps(self) -> int:
        """How many steps, with the cursor after them, can no longer change."""
        return self.timeline.steps

    @functools.cached_property
    def ready_steps(self) -> int:
        """How many steps can be read now."""
        return self.settled_steps

    @functools.cached_property
    def phase_steps(self) -> list[int]:
        """Where the weights, the batch size or the length change."""
        return [self.timeline.step_from(p.start) for p in self.plan.phases if p.reorders]

    def step_of(self, phase: Phase) -> int:
        """The first that a phase applies to."""
        group = self.timeline.group(self.timeline.step_from(phase.start))
        return min(group.start + phase.steps_before, group.stop)

    def seq_len(self, step: int) -> int:
        return whole_seq_len(self.plan.settings) // len(self.timeline.group(step))

    def settings_at(self, step: int) -> Settings:
        """The plan's, with the length of that step's rows."""
        settings = self.plan.settings
        return replace(settings, seq_len=self.seq_len(step)) if settings.max_seq_len else settings

    def tokens(self, steps: range) -> int:
        """How many consecutive steps deliver, counting any padding."""
        runs = self.timeline.delivered(steps)
        return sum(self.timeline.rows(run) * self.seq_len(run.start) for run in runs)

    def ended_by(self, step: int, max_steps: int | None) -> bool:
        """Whether the run is known to end before a step: at its limit, or with its sources."""
        at_limit = max_steps is not None and step >= max_steps
        return at_limit or (step >= self.timeline.steps and self._end_is_final)

    def rows(self, seed: int, positions: Ints) -> tuple[Ints, Ints]:
        """The source (an index into the pins) and the row id at each position."""
        settings = self.plan.settings
        sources, draws = self.blend.draw(positions)
        passes, lows, sizes, places = self.blend.passes.find(sources, draws)
        keys = self._pass_keys(seed, sources, passes, lows)
        ids = lows + self._shuffle.row_at(places, sizes, keys, self._blocks)
        if settings.max_rows:  # the subset is spread evenly through each source
            ids = (ids.astype(object) * self._totals[sources] // sizes).astype(np.int64)
        return sources, ids

    def positions(
        self, seed: int, source: int, ids: Ints, within: range
    ) -> Iterator[tuple[Ints, Ints]]:
        """The inverse of `rows`: the positions in a range that have any of these rows, and which.

        They come many at a time, in no order.
        """
        for positions, found in self._positions_near(seed, source, ids, within):
            inside = (within.start <= positions) & (positions < within.stop)
            if inside.any():
                yield positions[inside], found[inside]

    def counts(self, position: int) -> Ints:
        """How many of the first `position` rows each source gives."""
        return self.blend.counts(position)

    def after_next_pass(self, source: int, position: int) -> int:
        """Where a source ends the first pass that it starts at or after a position."""
        passes = self.blend.passes
        drawn = int(self.counts(position)[source])
        begun = passes.number(source, drawn - 1) + 1 if drawn else 0
        last = np.array([passes.draws_in(source, begun + 1) - 1])
        return min(int(self.blend.positions(np.array([source]), last)[0]) + 1, MAX_POSITION)

    def supply(self) -> Ints:
        """The rows that each source gives before it repeats or is exhausted."""
        passes = self.plan.settings.max_passes or 1
        return np.array([self.blend.passes.draws_in(i, passes) for i in range(len(self.sizes))])

    def last_fresh_positions(self) -> Ints:
        """Where each source gives the last row of its `supply`, or MAX_POSITION if never."""
        return self.blend.positions(np.arange(len(self.sizes)), self.supply() - 1)

    def source_keys(self, seed: int, purpose: str) -> Keys:
        return _source_keys(seed, purpose, self._names)

    def group(self, step: int) -> range:
        """The steps that share their positions with this one, by bucketing or as pieces of rows."""
        if size := self.plan.settings.bucket_steps:
            return self.timeline.window(step, size, self.phase_steps)
        return self.timeline.group(step)

    def epoch_steps(self, epoch: int, max_steps: int | None) -> range:
        require(epoch >= 0, f"there is no epoch {epoch}. Epochs count from 0.")
        steps = self.timeline.epoch_steps(epoch)
        return steps if max_steps is None else steps[: max(max_steps - steps.start, 0)]

    def shapes(self, step: int, max_steps: int | None) -> set[Shape]:
        """Those of the steps still to be delivered, or else that of this step."""
        timeline = self.timeline
        runs = timeline.delivered(range(step, timeline.steps if max_steps is None else max_steps))
        firsts = [run.start for run in runs] or [step]
        return {
            Shape(timeline.batch_size(first), self.settings_at(first).width) for first in firsts
        }

    def largest(self, step: int, max_steps: int | None) -> Shape:
        """Of `shapes`, the one with the most tokens."""
        return max(self.shapes(step, max_steps), key=lambda shape: shape.tokens)

    def step_rows(self, step: int) -> int:
        """Over all ranks."""
        return len(self.timeline.span(step))

    def step_at(self, cursor: Cursor) -> int:
        return self.timeline.step_at(cursor)

    def check_place(self, step: int) -> None:
        """Refuse a step that a loader cannot stand before. The end of the run is such a place."""
        if not 0 <= step <= self.settled_steps:
            raise self._no_step(step, last=self.settled_steps)

    def check_steps(self, steps: range) -> None:
        """Refuse steps that cannot be read."""
        if steps.stop > self.ready_steps:
            raise self._no_step(steps.stop - 1, last=self.ready_steps - 1)

    @functools.cached_property
    def _end_is_final(self) -> bool:
        return True

    def _no_step(self, step: int, last: int) -> Exception:
        return UsageError(f"there is no step {step}: the run has steps 0 to {last}.")

    def _epochs(self, mixes: Sequence[Mix]) -> Epochs:
        return Epochs([(mix.start, sum(mix.sizes)) for mix in mixes])

    def _positions_near(
        self, seed: int, source: int, ids: Ints, within: range
    ) -> Iterator[tuple[Ints, Ints]]:
        """Those of `positions`, and perhaps some outside the range."""
        kept = ids  # their ids in the subset of `max_rows`
        if (size := int(self.sizes[source])) < (total := int(self._totals[source])):
            kept = ceil_div(ids.astype(object) * size, total)
            in_subset = kept * total // size == ids
            ids, kept = ids[in_subset], kept[in_subset].astype(np.int64)
        draws = range(*(int(self.counts(edge)[source]) for edge in (within.start, within.stop)))
        for segment, times in self.blend.passes.covering(source, draws):
            own = np.flatnonzero((segment.low <= kept) & (kept < segment.low + segment.size))
            for first in range(0, times * len(own), _INVERTED_AT_ONCE):
                pairs = np.arange(first, min(first + _INVERTED_AT_ONCE, times * len(own)))
                repeats, which = np.divmod(pairs, len(own))
                sources, lows, sizes = (np.full_like(pairs, n) for n in (source, *segment[2:]))
                keys = self._pass_keys(seed, sources, segment.number + repeats, lows)
                places = self._shuffle.place_of(kept[own[which]] - lows, sizes, keys, self._blocks)
                drawn = segment.first_draw + repeats * sizes + places
                yield self.blend.positions(sources, drawn), ids[own[which]]

    def _pass_keys(self, seed: int, sources: Ints, passes: Ints, lows: Ints) -> Keys:
        keys = derive(self.source_keys(seed, "shuffle")[sources], passes)
        return np.where(lows > 0, derive(~keys, lows), keys) if lows.any() else keys


def make_timeline(
    settings: Settings, phases: Sequence[Phase], epochs: Epochs, end: int = MAX_POSITION
) -> Timeline:
    longest = whole_seq_len(settings)
    sizes = [Resize(0, settings.global_batch_size, pieces=longest // settings.seq_len)]
    for phase in phases:
        if phase.global_batch_size or phase.seq_len or phase.revives:
            size = phase.global_batch_size or sizes[-1].batch_size
            pieces = longest // phase.seq_len if phase.seq_len else sizes[-1].pieces
            sizes.append(Resize(phase.start, size, phase.revives, pieces))
    skips = [phase.skip for phase in phases if phase.skip_to]
    return Timeline(epochs, sizes, settings.epoch_end, end, skips)


def subset_sizes(rows: Sequence[int], max_rows: int | None) -> Ints:
    """Share `max_rows` among sources: one row each, and the rest by size.

    >>> subset_sizes([900, 100, 1], max_rows=13).tolist()
    [10, 2, 1]
    """
    if max_rows is None or max_rows >= sum(rows):
        return np.array(rows)
    require(
        max_rows >= len(rows),
        f"max_rows={max_rows} cannot draw from all {len(rows)} sources. "
        f"Use {len(rows)} or more, or choose fewer `sources`.",
    )
    return 1 + Mixture([count - 1 for count in rows]).counts(max_rows - len(rows))


def _most_passes(plan: Plan) -> int:
    settings = plan.settings
    passes = settings.max_passes or (MAX_POSITION if settings.on_exhausted == "repeat" else 1)
    if passes < MAX_POSITION and settings.on_exhausted != "stop":
        require(
            len(plan.pins) <= MAX_LEAVING,
            f"at most {MAX_LEAVING:,} sources can leave a mix one by one, and this run has "
            f"{len(plan.pins):,}. Use on_exhausted='stop', no weights, or fewer sources.",
        )
    return passes


def _mixes(phases: Sequence[Phase], sizes: Ints) -> tuple[Mix, ...]:
    mixes = []
    current = phases[0].rows or tuple(sizes.tolist())
    for phase in phases:
        if phase.rows:
            current = tuple(map(max, current, phase.rows))
        if phase.weights:
            mixes.append(Mix(phase.start, phase.weights, current))
    return tuple(mixes)


@functools.lru_cache(maxsize=64)
def _source_keys(seed: int, purpose: str, names: tuple[str, ...]) -> Keys:
    return np.array([root_key(seed, purpose, name) for name in names], np.uint64)


# Every rank resolves the same mix, and 1,000 sources that run out one by one take seconds.
_blend = functools.lru_cache(maxsize=4)(Blend)
