"""A plan's global order: which row of which source stands at each position. It reads no data."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tokenreel.arrays import Ints
from tokenreel.errors import UnavailableError, UsageError
from tokenreel.order.blend import Blend, Mix
from tokenreel.order.epochs import Epochs
from tokenreel.order.keys import Keys, derive, root_key
from tokenreel.order.mixture import MAX_POSITION, Mixture
from tokenreel.order.shuffles import SHUFFLES
from tokenreel.order.timeline import Cursor, Resize, Timeline
from tokenreel.stream.plan import Phase, Plan
from tokenreel.stream.settings import MAX_LEAVING, Settings
from tokenreel.wording import suggest


class LengthUnknownError(UnavailableError, TypeError):
    """Also a TypeError, which is how `list`, tqdm and others expect `len` to decline."""


class Ordering:
    def __init__(self, plan: Plan) -> None:
        self.plan, settings = plan, plan.settings
        # A followed source may have no rows yet. `ready_steps` keeps this stand-in from being read.
        self._totals = np.maximum([pin.rows for pin in plan.pins], 1)
        self.sizes = subset_sizes(self._totals.tolist(), settings.max_rows)
        self._listed, self._shuffle = _listed_rows(plan), SHUFFLES[settings.shuffle or "none"]

        passes = settings.max_passes or (MAX_POSITION if settings.on_exhausted == "repeat" else 1)
        count = len(plan.pins)
        if passes < MAX_POSITION and settings.on_exhausted != "stop" and count > MAX_LEAVING:
            raise UsageError(
                f"at most {MAX_LEAVING:,} sources can leave a mix one by one, and this run has "
                f"{count:,}. Use on_exhausted='stop', no weights, or fewer sources."
            )
        mixes = _mixes(plan.phases, self.sizes)
        self.blend = _blend(mixes, passes, settings.on_exhausted == "stop")
        lengths = [(mix.start, sum(mix.sizes)) for mix in mixes]
        if self._listed or plan.growing:  # while a build runs, its first epoch has no known end
            lengths = [(0, len(self._listed[0]) if self._listed else MAX_POSITION)]
        self.timeline = make_timeline(settings, plan.phases, Epochs(lengths), self.blend.end)
        self.ready_steps = self._ready_steps() if plan.growing else self.timeline.steps

    @functools.cached_property
    def phase_steps(self) -> list[int]:
        """Where the weights or the batch size change."""
        return [self.timeline.step_from(p.start) for p in self.plan.phases if p.reorders]

    def rows(self, seed: int, positions: Ints) -> tuple[Ints, Ints]:
        """The source (an index into the pins) and the row id at each position."""
        if self._listed:
            place = positions % len(self._listed[0])
            return self._listed[0][place], self._listed[1][place]
        settings = self.plan.settings
        sources, draws = self.blend.draw(positions)
        passes, lows, sizes, places = self.blend.passes.find(sources, draws)
        keys = self._pass_keys(seed, sources, passes, lows)
        ids = lows + self._shuffle.row_at(places, sizes, keys, settings.block_rows)
        if settings.max_rows:  # the subset is spread evenly through each source
            ids = (ids.astype(object) * self._totals[sources] // sizes).astype(np.int64)
        return sources, ids

    def positions(self, seed: int, source: int, row: int, within: range) -> Iterator[int]:
        """The inverse of `rows`: the positions in a range that have a row, in order."""
        found: Iterator[int]
        if self._listed:
            sources, ids = self._listed
            places = np.flatnonzero((sources == source) & (ids == row)).tolist()
            starts = range(within.start - within.start % len(ids), within.stop, len(ids))
            found = (start + place for start in (starts if places else ()) for place in places)
        else:
            found = self._drawn_at(seed, source, row, within)
        return (position for position in found if position in within)

    def after_next_pass(self, source: int, position: int) -> int:
        """Where a source ends the first pass that it starts at or after a position."""
        if self._listed:
            length = len(self._listed[0])
            return (-(-position // length) + 1) * length
        passes, drawn = self.blend.passes, int(self.counts(position)[source])
        begun = passes.number(source, drawn - 1) + 1 if drawn else 0
        last = np.array([passes.draws_in(source, begun + 1) - 1])
        return min(int(self.blend.positions(np.array([source]), last)[0]) + 1, MAX_POSITION)

    def _drawn_at(self, seed: int, source: int, row: int, within: range) -> Iterator[int]:
        size, total = int(self.sizes[source]), int(self._totals[source])
        kept = -(-row * size // total)  # its id in the subset of `max_rows`
        if kept * total // size != row:
            return
        draws = range(*(int(self.counts(edge)[source]) for edge in (within.start, within.stop)))
        segments = self.blend.passes.holding(source, kept, draws)
        while some := list(itertools.islice(segments, 4096)):
            firsts, passes, lows, sizes = np.array(some).T
            sources = np.full_like(firsts, source)
            keys = self._pass_keys(seed, sources, passes, lows)
            places = self._shuffle.place_of(kept - lows, sizes, keys, self.plan.settings.block_rows)
            yield from self.blend.positions(sources, firsts + places).tolist()

    def _pass_keys(self, seed: int, sources: Ints, passes: Ints, lows: Ints) -> Keys:
        keys = derive(self.source_keys(seed, "shuffle")[sources], passes)
        return np.where(lows > 0, derive(~keys, lows), keys) if lows.any() else keys

    def source_keys(self, seed: int, purpose: str) -> Keys:
        return np.array([root_key(seed, purpose, name) for name in self.plan.names], np.uint64)

    def counts(self, position: int) -> Ints:
        """How many of the first `position` rows each source gives."""
        if not self._listed:
            return self.blend.counts(position)
        sources, count = self._listed[0], len(self.sizes)
        epochs, offset = divmod(position, len(sources))
        whole, part = (np.bincount(rows, minlength=count) for rows in (sources, sources[:offset]))
        return epochs * whole + part

    def epoch_steps(self, epoch: int, max_steps: int | None) -> range:
        if self.plan.growing:
            raise LengthUnknownError(
                "the length of an epoch is unknown until the build is finished. Iterate without "
                "it, or set the run's length with max_steps."
            )
        if epoch < 0:
            raise UsageError(f"there is no epoch {epoch}. Epochs count from 0.")
        steps = self.timeline.epoch_steps(epoch)
        return steps if max_steps is None else steps[: max(max_steps - steps.start, 0)]

    def batch_sizes(self, step: int, max_steps: int | None) -> set[int]:
        """Those of the steps still to be delivered, or else that of this step."""
        timeline = self.timeline
        runs = timeline.delivered(range(step, MAX_POSITION if max_steps is None else max_steps))
        return {timeline.batch_size(run.start) for run in runs} or {timeline.batch_size(step)}

    def step_at(self, cursor: Cursor) -> int:
        ready = self.timeline.start(self.ready_steps)
        if self.plan.growing and (cursor.epoch or cursor.offset > ready):
            raise self._not_built(f"epoch {cursor.epoch}, offset {cursor.offset}")
        return self.timeline.step_at(cursor)

    def cursor_at(self, seed: int, step: int) -> Cursor:
        if self.plan.growing and step > self.ready_steps:
            raise self._not_built(f"step {step}")
        if not 0 <= step <= self.ready_steps:
            raise UsageError(f"there is no step {step}: the run has steps 0 to {self.ready_steps}.")
        return self.timeline.cursor(seed, step)

    def check_steps(self, steps: range) -> None:
        if steps.stop > self.ready_steps:
            if self.plan.growing:
                raise self._not_built(f"step {steps.stop - 1}")
            last = self.ready_steps - 1
            raise UsageError(f"there is no step {steps.stop - 1}: the run has steps 0 to {last}.")

    def _ready_steps(self) -> int:
        """While a build runs: how many steps, with the cursor after them, can no longer change."""
        settings, timeline = self.plan.settings, self.timeline
        window = settings.block_rows if settings.shuffle == "window" else 1
        final = [
            pin.rows // window * window if pin.build else MAX_POSITION for pin in self.plan.pins
        ]
        everyone = np.arange(len(final))
        rows = min(int(self.blend.positions(everyone, np.array(final)).min()), self.blend.end)
        known = sum(pin.rows for pin in self.plan.pins)
        # The epoch must be known to go on after the step: by one row, or by a step under `drop`.
        steps = timeline.step_from(known + 1) - 2 if settings.epoch_end == "drop" else known
        steps = max(min(steps, timeline.step_from(min(rows + 1, known)) - 1), 0)
        if not settings.bucket_steps or not steps:
            return steps
        since = max(step for step in self.phase_steps if step <= steps)
        return steps - (steps - since) % settings.bucket_steps

    def _not_built(self, place: str) -> UnavailableError:
        return UnavailableError(
            f"{place} is not built yet: {self.ready_steps} steps are ready. Wait for the builder."
        )


def make_timeline(
    settings: Settings, phases: Sequence[Phase], epochs: Epochs, end: int = MAX_POSITION
) -> Timeline:
    sizes = [Resize(0, settings.global_batch_size)]
    for phase in phases:
        if phase.global_batch_size or phase.revives:
            size = phase.global_batch_size or sizes[-1].batch_size
            sizes.append(Resize(phase.start, size, phase.revives))
    skips = [range(phase.start, phase.skip_to) for phase in phases if phase.skip_to]
    return Timeline(epochs, sizes, settings.epoch_end, end, skips)


def _mixes(phases: Sequence[Phase], sizes: Ints) -> tuple[Mix, ...]:
    mixes, current = [], phases[0].rows or tuple(sizes.tolist())
    for phase in phases:
        if phase.rows:
            current = tuple(map(max, current, phase.rows))
        if phase.weights:
            mixes.append(Mix(phase.start, phase.weights, current))
    return tuple(mixes)


# Every rank asks for the same, and 1,000 sources that run out one by one take seconds.
_blend = functools.lru_cache(maxsize=4)(Blend)


def subset_sizes(rows: Sequence[int], max_rows: int | None) -> Ints:
    """Share `max_rows` among sources: one row each, and the rest by size."""
    if max_rows is None or max_rows >= sum(rows):
        return np.array(rows)
    if max_rows < len(rows):
        raise UsageError(
            f"max_rows={max_rows} cannot draw from all {len(rows)} sources. "
            f"Use {len(rows)} or more, or choose fewer `sources`."
        )
    return 1 + Mixture([count - 1 for count in rows]).counts(max_rows - len(rows))


def _listed_rows(plan: Plan) -> tuple[Ints, Ints] | None:
    if plan.row_ids_sha256:
        raise UsageError(
            "this run has `row_ids`, and a saved state holds only their hash. Give the run's "
            "settings too, such as with --settings."
        )
    if plan.settings.row_ids is None:
        return None
    numbers = {name: number for number, name in enumerate(plan.names)}
    sources, ids = [], []
    for row in plan.settings.row_ids:
        if isinstance(row, int) and len(numbers) > 1:
            raise UsageError(
                "each source numbers its own rows, so list them as (source, id) pairs, "
                "or choose one source with `sources`."
            )
        name, row_id = (plan.pins[0].name, row) if isinstance(row, int) else row
        if name not in numbers:
            raise UsageError(f"`row_ids` names the source {name!r}. {suggest(name, numbers)}")
        if row_id >= (rows := plan.pins[numbers[name]].rows):
            raise UsageError(f"source {name!r} has no row {row_id}: its ids are 0 to {rows - 1}.")
        sources.append(numbers[name])
        ids.append(row_id)
    return np.array(sources), np.array(ids)
