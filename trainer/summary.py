"""Says once what a loader will read, so that repeats are known before step 0."""

import logging

from tokenreel.stream.ordering import Ordering

log = logging.getLogger("tokenreel")

_MOST_SOURCES = 20


def log_summary(dataset: str, ordering: Ordering, epoch: int, step: int, world_size: int) -> None:
    """At level INFO, or WARNING if an epoch repeats a source."""
    plan, timeline, settings = ordering.plan, ordering.timeline, ordering.plan.settings
    head = (
        f"reading {dataset} ({settings.split}) from step {step}: {settings.layout} rows of "
        f"{settings.seq_len}, shuffle {settings.shuffle}, seed {settings.seed}, "
        f"{settings.global_batch_size} rows a step over {world_size} rank(s)"
    )
    if plan.growing:
        log.info("%s; following the build of %s", head, ", ".join(plan.names[:_MOST_SOURCES]))
        return
    steps = timeline.epoch_steps(epoch)
    before, after = (ordering.counts(e * timeline.epoch_rows) for e in (epoch, epoch + 1))
    passes = (after - before) / ordering.sizes
    lines = [f"{head}; epoch {epoch} has {timeline.rows(steps):,} rows in {len(steps):,} steps"]
    for i in (-passes).argsort(kind="stable")[:_MOST_SOURCES]:
        lines.append(
            f"  {plan.pins[i].name}: {ordering.sizes[i]:,} rows, {passes[i]:.3g} passes an epoch"
        )
    if len(passes) > _MOST_SOURCES:
        lines.append(f"  and {len(passes) - _MOST_SOURCES:,} sources with no more passes than that")
    log.log(logging.WARNING if passes.max() > 1 else logging.INFO, "\n".join(lines))
