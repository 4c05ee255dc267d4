"""A run's phases, as people want to see them."""

from collections.abc import Collection, Iterator
from typing import Any

from tokenreel.order.mixture import integer_weights
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.plan import Phase
from tokenreel.stream.plan.written import as_written
from tokenreel.values import Value


class Milestone(Value, frozen=True):
    """What changes at one step of a run. The first has all that the run begins with.

    `changes` has some of `seq_len`, `global_batch_size`, `weights` (as shares), `rows` (each source
    that has grown, and its new size), `skip` (a start and a stop) and `quarantine` (documents).
    """

    step: int
    tokens: int  # delivered before it, counting any padding
    changes: dict[str, Any]


def history(ordering: Ordering) -> list[Milestone]:
    plan = ordering.plan
    timeline = ordering.timeline
    by_step = {0: {"seq_len": ordering.seq_len(0), "global_batch_size": timeline.batch_size(0)}}
    sizes = plan.phases[0].rows
    for phase in plan.phases:
        changes = dict(_changes(ordering, phase))
        grown = zip(plan.names, sizes, phase.rows, strict=False)
        if rows := {name: now for name, was, now in grown if now > was}:
            changes["rows"] = rows
            sizes = tuple(map(max, sizes, phase.rows))
        if changes:
            by_step.setdefault(ordering.step_of(phase), {}).update(changes)
    return [Milestone(s, ordering.tokens(range(s)), by_step[s]) for s in sorted(by_step)]


def undoing(before: Ordering, after: Ordering, step: int, kept: Collection[str]) -> str:
    """A warning, if weights at a step drop a source, and a phase that was planned brings it back.

    `kept` are the sources of those weights.
    """
    now = before.timeline.start(step)
    mixes = [phase for phase in before.plan.phases if phase.weights]
    in_force = [phase for phase in mixes if phase.start <= now][-1]
    dropped = _shares(before.plan.names, in_force).keys() - kept
    planned = {phase.start for phase in mixes if phase.start > now}
    phases = [phase for phase in after.plan.phases if phase.start in planned]
    for index, phase in enumerate(phases):
        if back := dropped & _shares(after.plan.names, phase).keys():
            return (
                f"source {min(back)!r} is dropped, but {_origin(after, phases[index:])} brings it "
                f"back at step {after.step_of(phase):,}. To replace the rest of the schedule, "
                "amend with `schedule`: [] ends it, and a list of entries takes its place."
            )
    return ""


def _origin(ordering: Ordering, phases: list[Phase]) -> str:
    """What made the first of these. If that is a stair of a ramp, a later one has its weights."""
    plan = ordering.plan
    for phase in phases:
        for number, change in enumerate(plan.settings.schedule, 1):
            weights = [(change.weights or {}).get(name, 0) for name in plan.names]
            may_be_it = any(weights) and (phase is phases[0] or change.ramps)
            if may_be_it and integer_weights(weights) == phase.weights:
                return f"entry {number} of the schedule, {as_written(change)},"
    return "an earlier amendment"


def _changes(ordering: Ordering, phase: Phase) -> Iterator[tuple[str, Any]]:
    if phase.seq_len:
        yield "seq_len", phase.seq_len
    if phase.global_batch_size:
        yield "global_batch_size", phase.global_batch_size
    if phase.weights:
        yield "weights", _shares(ordering.plan.names, phase)
    if phase.skip_to:
        steps = ordering.timeline.steps_of(phase.skip)
        yield "skip", (steps.start, steps.stop)
    if phase.quarantine:
        yield "quarantine", [(ref.source, ref.number) for ref in phase.quarantine]


def _shares(names: list[str], phase: Phase) -> dict[str, float]:
    total = sum(phase.weights)
    return {name: w / total for name, w in zip(names, phase.weights, strict=True) if w}
