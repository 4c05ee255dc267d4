"""Says once what a loader will read, so that repeats are known before step 0."""

import itertools
import logging
import sys
from collections.abc import Collection

import numpy as np

from tokenreel.order.mixture import MAX_POSITION
from tokenreel.stream.amend.amendment import Amendment
from tokenreel.stream.amend.cautions import ONE_STAIR, cautions
from tokenreel.stream.plan.derived import inherited_mix
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.schedule import is_one_stair
from tokenreel.stream.settings import Settings, batch_sizes
from tokenreel.trainer.position import Position
from tokenreel.wording import listed

log = logging.getLogger("tokenreel")

_MOST_SOURCES = 20


def log_summary(
    dataset: str, ordering: Ordering, position: Position, world_size: int, max_steps: int | None
) -> None:
    """Of the whole run if its length is known, and otherwise of this epoch.

    It is at level INFO, or WARNING if that repeats a source or the schedule is cut short.
    """
    plan, timeline, settings = ordering.plan, ordering.timeline, ordering.plan.settings
    step = position.step
    head = (
        f"reading {dataset} ({settings.split}) from step {step}: {settings.layout} rows of "
        f"{ordering.seq_len(step)}, shuffle {settings.shuffle}, seed {settings.seed}, "
        f"{timeline.batch_size(step)} rows a step over {world_size} rank(s)"
    )
    resizes = (change for change in settings.schedule if change.global_batch_size)
    for sizes, change in zip(itertools.pairwise(batch_sizes(settings)), resizes, strict=True):
        if is_one_stair(*sizes, change.ramp):
            _say(logging.WARNING, ONE_STAIR.format(*sizes))
    if plan.growing:
        _say(logging.INFO, f"{head}; following the build of {listed(plan.names)}")
        return
    ends = max_steps is not None or timeline.end < MAX_POSITION
    if ends and settings.split == "train":
        steps = range(timeline.steps)[:max_steps]
        subject, scope = "the run", "in the run"
        drawn = np.zeros_like(ordering.sizes)
        for extent in map(timeline.extent, timeline.delivered(steps)):
            drawn += ordering.counts(extent.stop) - ordering.counts(extent.start)
        passes = np.array([ordering.blend.passes.done(*one) for one in enumerate(drawn.tolist())])
    else:
        epoch = position.cursor.epoch
        steps = timeline.epoch_steps(epoch)
        subject, scope = f"epoch {epoch}", "an epoch"
        rows = timeline.epochs.span(epoch)
        passes = (ordering.counts(rows.stop) - ordering.counts(rows.start)) / ordering.sizes
    lines = [f"{head}; {subject} has {timeline.rows(steps):,} rows in {len(steps):,} steps"]
    length = f" of {settings.max_seq_len} tokens" if settings.max_seq_len else ""
    for i in (-passes).argsort(kind="stable")[:_MOST_SOURCES]:
        held = f"{ordering.sizes[i]:,} rows{length}"
        lines.append(f"  {plan.pins[i].name}: {held}, {passes[i]:.3g} passes {scope}")
    if len(passes) > _MOST_SOURCES:
        lines.append(f"  and {len(passes) - _MOST_SOURCES:,} sources with no more passes than that")
    unreached = [step for step in ordering.phase_steps if step >= timeline.steps]
    if timeline.end < MAX_POSITION:
        early = f", before the change at step {unreached[0]:,}" if unreached else ""
        lines.append(f"  its sources run out, and it ends, after {timeline.steps:,} steps{early}")
    _say(logging.WARNING if passes.max() > 1 or unreached else logging.INFO, "\n".join(lines))


def warn_of_training_mix(settings: Settings, overrides: Collection[str]) -> None:
    if inherited := inherited_mix(settings, overrides):
        _say(
            logging.WARNING,
            f"the {settings.split} split is read with the {' and '.join(inherited)} of the "
            "training settings, so it will repeat some sources and leave out part of others. "
            f"To read all of it once, leave them out, as loader.held_out({settings.split!r}) does.",
        )


def warn_of_amendment(old: Ordering, new: Ordering, change: Amendment) -> None:
    for caution in cautions(old, new, change):
        _say(logging.WARNING, caution)


def _say(level: int, message: str) -> None:
    if log.hasHandlers() or log.level:
        log.log(level, "%s", message)
    else:  # logging is not set up, and would swallow it
        print(f"tokenreel: {message}", file=sys.stderr)
