"""Says once what a loader will read, so that repeats are known before step 0."""

import logging
import sys
from collections.abc import Collection

from tokenreel.order.mixture import MAX_POSITION
from tokenreel.stream.plan.derived import inherited_mix
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.settings import Settings
from tokenreel.wording import listed

log = logging.getLogger("tokenreel")

_MOST_SOURCES = 20


def log_summary(dataset: str, ordering: Ordering, epoch: int, step: int, world_size: int) -> None:
    """At level INFO, or WARNING if an epoch repeats a source or the schedule is cut short."""
    plan, timeline, settings = ordering.plan, ordering.timeline, ordering.plan.settings
    head = (
        f"reading {dataset} ({settings.split}) from step {step}: {settings.layout} rows of "
        f"{settings.seq_len}, shuffle {settings.shuffle}, seed {settings.seed}, "
        f"{timeline.batch_size(step)} rows a step over {world_size} rank(s)"
    )
    if plan.growing:
        _say(logging.INFO, f"{head}; following the build of {listed(plan.names)}")
        return
    steps = timeline.epoch_steps(epoch)
    rows = timeline.epochs.span(epoch)
    before, after = ordering.counts(rows.start), ordering.counts(rows.stop)
    passes = (after - before) / ordering.sizes
    lines = [f"{head}; epoch {epoch} has {timeline.rows(steps):,} rows in {len(steps):,} steps"]
    for i in (-passes).argsort(kind="stable")[:_MOST_SOURCES]:
        lines.append(
            f"  {plan.pins[i].name}: {ordering.sizes[i]:,} rows, {passes[i]:.3g} passes an epoch"
        )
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


def _say(level: int, message: str) -> None:
    if log.hasHandlers() or log.level:
        log.log(level, "%s", message)
    else:  # logging is not set up, and would swallow it
        print(f"tokenreel: {message}", file=sys.stderr)
