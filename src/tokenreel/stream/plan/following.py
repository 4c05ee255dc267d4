"""The rules of `follow`: a run that reads a dataset while it is built.

Its plan names the build and pins no shards, so it is the same whenever it is made. Binding it gives
pins for as far as the build has got. They are `growing` until their source is finished.
"""

import functools
import itertools
import logging
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from tokenreel.errors import BuildError, MismatchError, UnavailableError, require
from tokenreel.order.blend import Mix
from tokenreel.order.epochs import Epochs
from tokenreel.order.mixture import MAX_POSITION
from tokenreel.order.timeline import Cursor
from tokenreel.store.manifest import Build
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.plan import Pin, Plan
from tokenreel.stream.settings import Settings, Shuffle

POLL_SECONDS = 0.1  # between looks at a build that is being waited for

log = logging.getLogger("tokenreel")


class LengthUnknownError(UnavailableError, TypeError):
    """Also a TypeError, which is how `list`, tqdm and others expect `len` to decline."""


class GrowingOrdering(Ordering):
    """The order while the build runs. Only its first `ready_steps` steps are final."""

    @functools.cached_property
    def settled_steps(self) -> int:
        settings = self.plan.settings
        timeline = self.timeline
        known_rows = sum(pin.rows for pin in self.plan.pins)

        def group_before(step: int) -> int:
            return timeline.group(step - 1).start if step else 0

        steps = group_before(timeline.step_from(min(self._final_rows() + 1, known_rows)))
        if settings.epoch_end == "drop":  # the epoch must be known to have one more whole group
            steps = min(steps, group_before(group_before(timeline.step_from(known_rows + 1))))
        return self._whole_windows(steps)

    @functools.cached_property
    def ready_steps(self) -> int:
        """A step waits until it is known whether it is the last, so that all ranks hear alike."""
        if self._end_is_final:
            return self.settled_steps
        return self._whole_windows(min(self.settled_steps, self.timeline.steps - 1))

    def epoch_steps(self, epoch: int, max_steps: int | None) -> range:
        raise LengthUnknownError(
            "the length of an epoch is unknown until the build is finished. Iterate without "
            "it, or set the run's length with max_steps."
        )

    def step_rows(self, step: int) -> int:
        return self.timeline.batch_size(step)  # a short one waits for the build's end

    def step_at(self, cursor: Cursor) -> int:
        if cursor.epoch or cursor.offset > self.timeline.cursor(0, self.settled_steps).offset:
            raise self._not_built(f"epoch {cursor.epoch}, offset {cursor.offset}")
        return super().step_at(cursor)

    def _no_step(self, step: int, last: int) -> Exception:
        return self._not_built(f"step {step}")

    def _not_built(self, place: str) -> UnavailableError:
        return UnavailableError(
            f"{place} is not built yet: {self.ready_steps} steps are ready. Wait for the builder."
        )

    def _epochs(self, mixes: Sequence[Mix]) -> Epochs:
        return Epochs([(0, MAX_POSITION)])  # the first has no known end

    @functools.cached_property
    def _end_is_final(self) -> bool:
        """Whether the run ends with rows to spare in every source that may still grow."""
        spare = self.counts(self.blend.end) < self.sizes
        return all(left for left, pin in zip(spare, self.plan.pins, strict=True) if pin.growing)

    def _whole_windows(self, steps: int) -> int:
        group = self.plan.settings.bucket_steps
        if not group or steps <= 0:
            return max(steps, 0)
        since = max(step for step in self.phase_steps if step <= steps)
        return steps - (steps - since) % group

    def _final_rows(self) -> int:
        """How many positions have a row that more data cannot displace."""
        settings = self.plan.settings
        window = settings.block_rows if settings.shuffle == "window" else 1
        final = [
            pin.rows // window * window if pin.growing else MAX_POSITION for pin in self.plan.pins
        ]
        first_open = self.blend.positions(np.arange(len(final)), np.array(final))
        return min(int(first_open.min()), self.blend.end)


def check_settings(settings: Settings) -> None:
    if not settings.follow:
        return
    require(
        not settings.allow_unfinished,
        "choose `follow` to wait for a build, or `allow_unfinished` to pin it, not both.",
    )
    require(
        settings.shuffle in (None, "window", "none"),
        "`follow` reads rows before the later ones exist. Use shuffle='window' or 'none'.",
    )
    require(
        not (settings.temperature or settings.max_rows or settings.row_ids),
        "`temperature`, `max_rows` and `row_ids` need final sizes, so they cannot `follow`.",
    )
    require(
        not settings.schedule or settings.epoch_end == "carry",
        "with `follow`, epochs end at unknown steps, so a schedule needs epoch_end='carry'.",
    )


def best_shuffle(settings: Settings) -> Shuffle:
    """The most thorough one that these settings allow."""
    return "window" if settings.follow else "full"


def check_sizes_known(pins: Sequence[Pin]) -> None:
    """Refuse to weigh several sources by their sizes, while those still change."""
    require(
        len(pins) == 1 or not any(pin.growing for pin in pins),
        "the sources' sizes are unknown while they build, so following several needs "
        "`weights`, here or in the recipe.",
    )


def followed_build(snapshot: Snapshot, pin: Pin) -> Build:
    """The build that makes the source of a growing pin."""
    builds = list(itertools.dropwhile(lambda b: b.id != pin.build, snapshot.header.builds))
    if not builds:
        raise MismatchError(
            f"the build of {snapshot.root.name!r} that this run follows, {pin.build[:12]}, was "
            "replaced by one of another recipe, or of inputs with other names, sizes or times. "
            "Use the original dataset or a copy of it, or start a new run."
        )
    # A build that was amended before it finished the source hands it on to the next.
    return next((build for build in builds if pin.source in build.ends), builds[-1])


def plan_to_keep(amended: Plan, before: Plan) -> Plan:
    """An amended plan as the loader saves it: while the build runs, it names the build alone."""
    return replace(amended, pins=before.pins) if amended.growing else amended


def progress(ordering: Ordering, snapshots: Mapping[str, Snapshot]) -> str:
    """How far the build has got, for those who wait. If it has stopped, this raises its error."""
    growing = [pin for pin in ordering.plan.pins if pin.growing]
    for pin in growing:
        snapshot = snapshots[pin.dataset]
        if snapshot.header.status in ("failed", "cancelled"):
            raise BuildError(
                f"the build of {snapshot.root.name!r} stopped before the next step was ready. "
                f"Run it again to carry on. It reported: {snapshot.header.error}"
            )
    tokens = sum(pin.tokens for pin in growing)
    return f"the build has made {tokens:,} tokens, enough for {ordering.ready_steps} steps"


def wait_for_dataset(settings: Settings, exists: Callable[[], bool], timeout: float) -> None:
    """A follower may well start before the builder has made the dataset."""
    if not settings.follow or exists():
        return
    log.warning("waiting up to %g s for the dataset to appear", timeout)
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and not exists():
        time.sleep(POLL_SECONDS)
