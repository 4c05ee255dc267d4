"""Applies an amendment to a plan, one kind of change after another."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction

from msgspec.structs import replace

from tokenreel.errors import UsageError, require
from tokenreel.stream.amend.amendment import Amended, Amendment
from tokenreel.stream.amend.remix import remixed
from tokenreel.stream.bound import Binder, BoundPlan
from tokenreel.stream.plan.lengths import check_length
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.pins import require_boundaries
from tokenreel.stream.plan.plan import DocumentRef, Phase, Plan
from tokenreel.stream.plan.rules import check_settings
from tokenreel.stream.plan.schedule import Phases, Timing, apply_in_turn, first_scheduled
from tokenreel.stream.plan.written import as_written
from tokenreel.stream.settings import MAX_QUARANTINED, Change

_REORDERING = ("weights", "global_batch_size", "seq_len")  # of a phase


def amend(bound: BoundPlan, change: Amendment) -> Amended:
    change.check()
    before = bound.ordering
    before.check_place(change.step)
    if change.cut_conversations:
        settings = replace(bound.settings, cut_conversations=True)
        bound = dataclasses.replace(bound, plan=replace(bound.plan, settings=settings))
    firsts = []
    if change.schedule is not None:
        bound, dropped = _unscheduled(bound, change.step)
        firsts += dropped
    if change.reorders:
        bound, step = _reordered(bound, change, Timing(change.step, change.ramp))
        firsts.append(step)
    if change.schedule is not None:
        bound, steps = _scheduled(bound, change, change.schedule.entries)
        firsts += steps
    _check_skips(before, bound.ordering, change.step)
    phases = _phases(bound)
    if change.skip:
        phases.add(_skipping(bound.ordering, change.skip.range, change.step))
        firsts.append(change.skip.start)
    if change.quarantine:
        phases.add(_quarantining(bound, change.quarantine, change.step))
        firsts.append(change.step)
    return Amended(replace(bound.plan, phases=phases.all), min(firsts, default=change.step))


def _phases(bound: BoundPlan) -> Phases:
    return Phases(bound.settings, bound.plan.phases, bound.ordering.timeline.epochs)


def _bound_to(plan: Plan, bound: BoundPlan) -> BoundPlan:
    return Binder(bound.catalog).bind(bound.homes[""], plan)


def _unscheduled(bound: BoundPlan, step: int) -> tuple[BoundPlan, list[int]]:
    """Without the changes of order that are still to come. Gives their steps too.

    An amendment that has just been made stays, though it starts where those may.
    """
    now = _boundary(bound.ordering, step).start
    planned = {phase.start: phase for phase in first_scheduled(bound.ordering).phases[1:]}
    empty = Phase()
    phases = []
    steps = []
    for phase in bound.plan.phases:
        unwanted = phase if phase.start > now else empty
        if phase.start == now:
            unwanted = planned.get(now, empty)
        keys = [key for key in _REORDERING if getattr(phase, key) == getattr(unwanted, key)]
        kept = replace(phase, **{key: getattr(empty, key) for key in keys})
        kept = kept if kept.weights else replace(kept, rows=())
        if kept != phase:
            steps.append(bound.ordering.step_of(phase))
        if kept != Phase(start=phase.start):
            phases.append(kept)
    return _bound_to(replace(bound.plan, phases=tuple(phases)), bound), steps


def _scheduled(
    bound: BoundPlan, change: Amendment, entries: Sequence[Change]
) -> tuple[BoundPlan, list[int]]:
    """Each entry is an amendment at a later step. Gives those steps too."""
    steps = []

    def apply(entry: Change, timing: Timing) -> Phases:
        nonlocal bound
        require(
            bound.plan.growing or timing.step <= bound.ordering.timeline.steps,
            f"the schedule's entry {as_written(entry)} falls after the run's end. Leave it out.",
        )
        later = Amendment(
            weights=entry.weights,
            sources=change.sources,
            global_batch_size=entry.global_batch_size,
            seq_len=entry.seq_len,
        )
        bound, step = _reordered(bound, later, timing)
        steps.append(step)
        return _phases(bound)

    phases = _phases(bound)
    apply_in_turn(
        entries, phases, apply, phases.step_in(Timing(change.step, change.ramp), Fraction(1))
    )
    return bound, steps


def _reordered(bound: BoundPlan, change: Amendment, timing: Timing) -> tuple[BoundPlan, int]:
    """With new weights, batch size or length. Gives the first step that differs too."""
    settings = bound.settings
    size = change.global_batch_size or 0
    asked = {"weights": change.weights, "temperature": change.temperature}
    check_settings(replace(settings, **asked, global_batch_size=size or 1))
    if change.seq_len:
        check_length(settings, change.seq_len)
    require(
        not (timing.ramp.tokens and bound.layout.single_documents),
        f"rows of layout={settings.layout!r} vary in length, so give `ramp_steps`.",
    )
    target = replace(_boundary(bound.ordering, timing.step), seq_len=change.seq_len or 0)
    plan = bound.plan
    if change.remixes:
        plan, target = remixed(bound, change, target)
    phases = Phases(settings, plan.phases, bound.ordering.timeline.epochs)
    starts = []
    if timing.ramp:
        require(not target.revives, "this run has ended, so it cannot ramp. Change it at once.")
        if plan.pins != bound.plan.pins:  # the new data is taken in as the ramp starts
            starts.append(target.start)
            phases.add(replace(target, weights=phases.weights_at(target.start)))
            phases = _phases(_bound_to(replace(plan, phases=phases.all), bound))
    starts += phases.move(replace(target, global_batch_size=size), timing)
    crossed = [p for p in plan.phases if p.reorders and target.start < p.start <= starts[-1]]
    if crossed and phases.all != plan.phases:  # unless it is this very ramp, asked for again
        raise UsageError(
            f"this ramp would run into the change at step {bound.ordering.step_of(crossed[0]):,}. "
            "Make it shorter, or replace the rest of the schedule with `schedule`; [] ends it."
        )
    bound = _bound_to(replace(plan, phases=phases.all), bound)
    bound.check_conversations()
    step = bound.ordering.timeline.step_from(starts[0])
    require(
        not change.remixes or step < bound.ordering.timeline.steps,
        f"with these weights the run would end before step {step}, since they name exhausted "
        "sources. Leave those out, or append to them.",
    )
    return bound, step


def _boundary(ordering: Ordering, step: int) -> Phase:
    """Where the order can change. Rows that a group of steps has begun must be used up first."""
    timeline = ordering.timeline
    if step < timeline.steps:
        group = ordering.group(step)
        step = step if step == group.start else group.stop
    start = timeline.start(step)
    return Phase(start=min(start, timeline.end), revives=start > timeline.end)


def _check_skips(before: Ordering, after: Ordering, step: int) -> None:
    """Those that are still to come must leave out the very same tokens."""

    def left_out(ordering: Ordering, phase: Phase) -> tuple[range, int, int]:
        timeline = ordering.timeline
        steps = timeline.steps_of(phase.skip)
        if not steps:
            return steps, 0, 0
        spared_first = (
            phase.steps_before * ordering.seq_len(steps[0]) * len(timeline.span(steps[0]))
        )
        spared_last = (
            phase.steps_after * ordering.seq_len(steps[-1]) * len(timeline.span(steps[-1]))
        )
        return timeline.extent(steps), spared_first, spared_last

    for phase in after.plan.phases:
        if before.timeline.start(step) < phase.skip_to <= after.timeline.end:
            require(
                left_out(before, phase) == left_out(after, phase),
                "this would regroup rows that are still to be skipped, and lose their neighbours "
                "too. Use a `step` after the skip.",
            )


def _skipping(ordering: Ordering, steps: range, now: int) -> Phase:
    if not now <= steps.start < steps.stop:
        raise UsageError(
            f"cannot skip steps {steps.start}:{steps.stop}. Give a range that is not empty and "
            f"starts at step {now} or later; to skip earlier ones, amend an earlier checkpoint."
        )
    ordering.check_place(steps.stop)
    timeline = ordering.timeline
    extent = timeline.extent(steps)
    return Phase(
        start=extent.start,
        skip_to=extent.stop,
        steps_before=steps.start - timeline.group(steps.start).start,
        steps_after=timeline.group(steps[-1]).stop - steps.stop,
    )


def _quarantining(bound: BoundPlan, documents: Sequence[DocumentRef], step: int) -> Phase:
    plan = bound.plan
    timeline = bound.ordering.timeline
    for document in documents:
        pin = plan.pins[bound.source_of(document)]
        require_boundaries(bound.snapshots[pin.dataset], "quarantine")
    start = min(timeline.start(step), timeline.end)
    new = Phase(start=start, steps_before=step - timeline.group(step).start)
    held = {ref for phase in plan.phases if phase.place <= new.place for ref in phase.quarantine}
    added = set(documents) - held
    if len(added) + sum(len(phase.quarantine) for phase in plan.phases) > MAX_QUARANTINED:
        raise UsageError(
            f"a run can quarantine at most {MAX_QUARANTINED:,} documents. For more, build a "
            "source without them, and move the weight to it."
        )
    return replace(new, quarantine=tuple(sorted(added)))
