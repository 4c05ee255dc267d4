"""A plan's global order: which row of which source stands at each position. It reads no data."""

import functools
from collections.abc import Sequence

import numpy as np

from tokenreel.errors import UnavailableError, UsageError
from tokenreel.order.blend import Blend
from tokenreel.order.keys import Ints, Keys, derive, root_key
from tokenreel.order.mixture import MAX_POSITION, Mixture
from tokenreel.order.shuffles import SHUFFLES
from tokenreel.order.timeline import Cursor, Timeline
from tokenreel.stream.plan import Phase, Plan
from tokenreel.stream.settings import MAX_LEAVING
from tokenreel.values import suggest


class LengthUnknownError(UnavailableError, TypeError):
    """Also a TypeError, which is how `list`, tqdm and others expect `len` to decline."""


class Ordering:
    def __init__(self, plan: Plan) -> None:
        self.plan, settings = plan, plan.settings
        # A followed source may have no rows yet. `ready_steps` keeps this stand-in from being read.
        self._totals = np.maximum([pin.rows for pin in plan.pins], 1)
        self.sizes = subset_sizes(self._totals.tolist(), settings.max_rows)
        self._listed = _listed_rows(plan)

        passes = settings.max_passes or (MAX_POSITION if settings.on_exhausted == "repeat" else 1)
        limits = tuple(min(size * passes, MAX_POSITION) for size in self.sizes.tolist())
        if passes < MAX_POSITION and settings.on_exhausted != "stop" and len(limits) > MAX_LEAVING:
            raise UsageError(
                f"at most {MAX_LEAVING:,} sources can leave a mix one by one, and this run has "
                f"{len(limits):,}. Use on_exhausted='stop', no weights, or fewer sources."
            )
        self.blend = _blend(plan.phases, limits, settings.on_exhausted == "stop")
        self.timeline = Timeline(
            len(self._listed[0]) if self._listed else int(self.sizes.sum()),
            settings.global_batch_size,
            settings.epoch_end,
            self.blend.end,
        )
        if self.timeline.drops_all and not plan.growing:
            raise UsageError(
                f"an epoch has {self.timeline.epoch_rows} rows, fewer than a global batch of "
                f"{settings.global_batch_size}, so epoch_end='drop' would drop them all. Use a "
                "smaller batch or another epoch_end."
            )
        self.ready_steps = self._ready_steps() if plan.growing else self.timeline.steps

    @functools.cached_property
    def phase_steps(self) -> list[int]:
        return [self.timeline.step_from(phase.start) for phase in self.plan.phases]

    def rows(self, seed: int, positions: Ints) -> tuple[Ints, Ints]:
        """The source (an index into the pins) and the row id at each position."""
        if self._listed:
            place = positions % self.timeline.epoch_rows
            return self._listed[0][place], self._listed[1][place]
        settings = self.plan.settings
        sources, draws = self.blend.draw(positions)
        sizes = self.sizes[sources]
        passes, places = np.divmod(draws, sizes)
        keys = derive(self.source_keys(seed, "shuffle")[sources], passes)
        ids = SHUFFLES[settings.shuffle or "none"](places, sizes, keys, settings.block_rows)
        if settings.max_rows:  # the subset is spread evenly through each source
            ids = (ids.astype(object) * self._totals[sources] // sizes).astype(np.int64)
        return sources, ids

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

    def step_at(self, cursor: Cursor) -> int:
        batch_size = self.timeline.batch_size
        if self.plan.growing and (cursor.epoch or cursor.offset > self.ready_steps * batch_size):
            raise self._not_built(f"epoch {cursor.epoch}, offset {cursor.offset}")
        return self.timeline.step_at(cursor) if cursor.epoch or cursor.offset else 0

    def cursor_at(self, seed: int, step: int) -> Cursor:
        if self.plan.growing and step > self.ready_steps:
            raise self._not_built(f"step {step}")
        if not 0 <= step <= self.ready_steps:
            raise UsageError(f"there is no step {step}: the run has steps 0 to {self.ready_steps}.")
        return self.timeline.cursor(seed, step) if step else Cursor(seed, 0, 0)

    def _ready_steps(self) -> int:
        """While a build runs: how many steps, with the cursor after them, can no longer change."""
        settings, timeline = self.plan.settings, self.timeline
        window = settings.block_rows if settings.shuffle == "window" else 1
        final = [
            pin.rows // window * window if pin.build else MAX_POSITION for pin in self.plan.pins
        ]
        # The epoch must be known to go on after the step: by one row, or by a step under `drop`.
        margin = timeline.batch_size if settings.epoch_end == "drop" else 1
        known = sum(pin.rows for pin in self.plan.pins) - margin
        rows = min(int(self.blend.positions(np.array(final)).min()), known, self.blend.end)
        steps = max(rows, 0) // timeline.batch_size
        if not settings.bucket_steps or not steps:
            return steps
        since = max(step for step in self.phase_steps if step <= steps)
        return steps - (steps - since) % settings.bucket_steps

    def _not_built(self, place: str) -> UnavailableError:
        return UnavailableError(
            f"{place} is not built yet: {self.ready_steps} steps are ready. Wait for the builder."
        )


@functools.lru_cache(maxsize=4)  # every rank asks for the same, and 1,000 sources take seconds
def _blend(phases: tuple[Phase, ...], limits: tuple[int, ...], stop: bool) -> Blend:
    return Blend([(phase.start, phase.weights) for phase in phases], np.array(limits), stop)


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
