"""Changes a run from a step on, by adding phases to its plan. What came before stays the same."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from tokenreel.errors import UnavailableError, UsageError
from tokenreel.order.mixture import integer_weights
from tokenreel.store.manifest import Count
from tokenreel.stream.bound import Binder, BoundPlan
from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.pins import check_boundaries, first_pin, require_boundaries, too_small
from tokenreel.stream.plan.plan import DocumentRef, Phase, Pin, Plan, Steps
from tokenreel.stream.plan.resolve import by_size, chosen_sources
from tokenreel.stream.plan.rules import check_settings
from tokenreel.stream.plan.sources import SourceRef, named_sources
from tokenreel.stream.plan.vocabularies import check_same_vocabulary
from tokenreel.stream.settings import (
    MAX_PHASES,
    MAX_QUARANTINED,
    MAX_SOURCES,
    MAX_WEIGHTS,
    BatchSize,
    check_weights,
)
from tokenreel.values import Value


class Amendment(Value, frozen=True, kw_only=True):
    """Changes to a run, from `step` on. They are the arguments of `Loader.amend`."""

    step: Count = 0
    weights: dict[str, float] | None = None
    temperature: float | None = None
    sources: dict[str, str] = {}
    global_batch_size: BatchSize | None = None
    skip: Steps | None = None
    quarantine: tuple[DocumentRef, ...] = ()
    cut_conversations: bool = False

    def __post_init__(self) -> None:
        if self.weights is not None:  # here, since a message cannot tell no weights from none given
            check_weights(self.weights)

    @property
    def remixes(self) -> bool:
        return self.weights is not None or self.temperature is not None


class Amended(Value, frozen=True):
    """The plan to read from now."""

    plan: Plan
    step: int = 0  # the first that differs


def amend(bound: BoundPlan, change: Amendment) -> Amended:
    reorders = change.remixes or change.global_batch_size
    if not (reorders or change.skip or change.quarantine or change.cut_conversations):
        raise UsageError(
            "there is nothing to change. Give weights, a temperature, a global_batch_size, "
            "steps to skip, or documents to quarantine."
        )
    if unweighted := change.sources.keys() - (change.weights or change.sources).keys():
        raise UsageError(f"source {min(unweighted)!r} has no weight. Add it to `weights`.")
    if change.sources and not change.remixes:
        raise UsageError("a new source needs a share of the mix. Give `weights` too.")
    plan = bound.plan
    ordering = bound.ordering
    ordering.check_place(change.step)
    if change.cut_conversations:
        plan = replace(plan, settings=replace(plan.settings, cut_conversations=True))
        bound = dataclasses.replace(bound, plan=plan)
    firsts = []
    if reorders:
        step, phase = _boundary(ordering, change.step)
        asked = {name: getattr(change, name) for name in ("weights", "temperature")}
        size = change.global_batch_size or 0
        check_settings(replace(plan.settings, **asked, global_batch_size=size or 1))
        if change.remixes:
            plan, phase = _remixed(bound, change, phase)
        plan = _with_phase(plan, replace(phase, global_batch_size=size))
        bound = Binder(bound.catalog).bind(bound.homes[""], plan)
        bound.check_conversations()
        _check_outcome(bound.ordering, step, change.remixes)
        firsts.append(step)
    if change.skip:
        plan = _with_phase(plan, _skipping(bound.ordering, change.skip.range, change.step))
        firsts.append(change.skip.start)
    if change.quarantine:
        plan = _with_phase(plan, _quarantining(bound, change.quarantine, change.step))
        firsts.append(change.step)
    return Amended(plan, min(firsts, default=change.step))


def _boundary(ordering: Ordering, step: int) -> tuple[int, Phase]:
    """Where the order can change. Rows that bucketing has already sorted must be used up first."""
    timeline = ordering.timeline
    if step < timeline.steps:
        group = ordering.bucket_group(step)
        step = step if step == group.start else group.stop
    start = timeline.start(step)
    return step, Phase(start=min(start, timeline.end), revives=start > timeline.end)


def _check_outcome(ordering: Ordering, step: int, remixed: bool) -> None:
    timeline = ordering.timeline
    if remixed and timeline.steps <= step:
        raise UsageError(
            f"with these weights the run would end before step {step}, since they name exhausted "
            "sources. Leave those out, or append to them."
        )
    for phase in ordering.plan.phases:
        if timeline.start(step) <= phase.start < phase.skip_to <= timeline.end:
            steps = range(timeline.step_from(phase.start), timeline.step_from(phase.skip_to))
            if not steps or timeline.extent(steps) != range(phase.start, phase.skip_to):
                raise UsageError(
                    "this would regroup rows that are still to be skipped, and lose their "
                    "neighbours too. Use a `step` after the skip."
                )


def _remixed(bound: BoundPlan, change: Amendment, phase: Phase) -> tuple[Plan, Phase]:
    """The plan with its pins brought up to date, and the phase with the new weights."""
    plan = bound.plan
    old = {pin.name: pin for pin in plan.pins}
    offered = _offered(bound, change.sources)
    in_force = next(p for p in reversed(plan.phases) if p.weights and p.start <= phase.start)
    reading = {name: 1.0 for name, weight in zip(old, in_force.weights, strict=True) if weight}
    weights = change.weights or reading | dict.fromkeys(change.sources, 1.0)
    chosen = chosen_sources(offered, weights, ())
    pins = dict(sorted((old | _current_pins(bound, chosen, offered)).items()))
    if len(pins) > MAX_SOURCES:
        raise UsageError(f"a run can have at most {MAX_SOURCES:,} sources. Add fewer.")

    def relaid(values: Sequence[int]) -> tuple[int, ...]:
        by_name = dict(zip(old, values, strict=False))
        return tuple(by_name.get(name, 0) for name in pins) if values else ()

    phases = list(plan.phases)
    if pins != old or phases[0].rows:
        phases[0] = replace(phases[0], rows=phases[0].rows or tuple(p.rows for p in plan.pins))
        before = [p.rows for p in phases if p.rows and p.start <= phase.start]
        had = relaid([max(rows) for rows in zip(*before, strict=True)])
        rows = (pins[name].rows if name in chosen else n for name, n in zip(pins, had, strict=True))
        phase = replace(phase, rows=tuple(rows))
    if change.temperature:
        by_temperature = by_size([pins[name].rows for name in chosen], change.temperature)
        weights = dict(zip(chosen, by_temperature, strict=True))
    phase = replace(phase, weights=integer_weights([weights.get(name, 0) for name in pins]))
    phases = [replace(p, weights=relaid(p.weights), rows=relaid(p.rows)) for p in phases]
    return Plan(plan.settings, tuple(pins.values()), tuple(phases)), phase


def _offered(bound: BoundPlan, aliases: Mapping[str, str]) -> dict[str, SourceRef]:
    """The names that weights may use, and the source that each stands for."""
    plan = bound.plan
    pinned = {pin.name: pin.reference for pin in plan.pins}
    added = {name: SourceRef.parse(text) for name, text in aliases.items()}
    for name, reference in added.items():
        if pinned.get(name, reference) != reference:
            raise UsageError(f"{name!r} is {str(pinned[name])!r} in this run. Choose another name.")
    named = named_sources(plan.settings) | added | pinned
    own = (SourceRef("", name) for name in bound.open().header.sources)
    return {ref.source: ref for ref in own if ref not in named.values()} | named


def _current_pins(
    bound: BoundPlan, names: Sequence[str], offered: Mapping[str, SourceRef]
) -> dict[str, Pin]:
    plan = bound.plan
    old = {pin.name: pin for pin in plan.pins}
    if plan.growing or plan.settings.max_rows:
        if not (added := [name for name in names if name not in old]):
            return {}
        if plan.growing:
            raise UnavailableError(
                f"{added[0]!r} can be added once the followed build is finished."
            )
        raise UsageError(f"max_rows fixes this run's rows, so {added[0]!r} cannot be added.")

    def identity(reference: SourceRef) -> tuple[Path, str]:
        return bound.open(reference.dataset).root.resolve(), reference.source

    pins = {}
    taken = {identity(pin.reference): pin.name for pin in plan.pins}
    for name in names:
        reference = offered[name]
        if name not in old and (first := taken.setdefault(identity(reference), name)) != name:
            raise UsageError(
                f"this run reads {str(reference)!r} as {first!r}, and a second name would repeat "
                "its rows. Use that one."
            )
        snapshot = bound.open(reference.dataset)
        check_same_vocabulary(bound.open(), snapshot)
        check_boundaries(snapshot, plan.settings)
        pin = first_pin(snapshot, Pin.naming(name, reference), replace(plan.settings, follow=False))
        if name not in old and not pin.rows:
            raise too_small(pin, plan.settings)
        if name not in old or pin.shards > old[name].shards:
            pins[name] = pin
    return pins


def _skipping(ordering: Ordering, steps: range, now: int) -> Phase:
    if not now <= steps.start < steps.stop:
        raise UsageError(
            f"cannot skip steps {steps.start}:{steps.stop}. Give a range that is not empty and "
            f"starts at step {now} or later; to skip earlier ones, amend an earlier checkpoint."
        )
    ordering.check_place(steps.stop)
    extent = ordering.timeline.extent(steps)
    return Phase(start=extent.start, skip_to=extent.stop)


def _quarantining(bound: BoundPlan, documents: Sequence[DocumentRef], step: int) -> Phase:
    plan = bound.plan
    timeline = bound.ordering.timeline
    for document in documents:
        pin = plan.pins[bound.source_of(document)]
        require_boundaries(bound.snapshots[pin.dataset], "quarantine")
    start = min(timeline.start(step), timeline.end)
    held = {ref for phase in plan.phases if phase.start <= start for ref in phase.quarantine}
    added = set(documents) - held
    if len(added) + sum(len(phase.quarantine) for phase in plan.phases) > MAX_QUARANTINED:
        raise UsageError(
            f"a run can quarantine at most {MAX_QUARANTINED:,} documents. For more, build a "
            "source without them, and move the weight to it."
        )
    return Phase(start=start, quarantine=tuple(sorted(added)))


def _with_phase(plan: Plan, new: Phase) -> Plan:
    """A phase that starts with another is merged into it, so amending twice changes nothing."""
    phases = {phase.start: phase for phase in plan.phases}
    old = phases.get(new.start, Phase(start=new.start))
    merged = Phase(
        start=new.start,
        weights=new.weights or old.weights,
        rows=new.rows or old.rows,
        global_batch_size=new.global_batch_size or old.global_batch_size,
        revives=new.revives or old.revives,
        skip_to=max(new.skip_to, old.skip_to),
        quarantine=tuple(sorted({*old.quarantine, *new.quarantine})),
    )
    if merged == old:
        return plan
    phases[new.start] = merged
    weights = sum(len(phase.weights) for phase in phases.values())
    if len(phases) > MAX_PHASES or weights > MAX_WEIGHTS:
        raise UsageError(
            f"a run can have at most {MAX_PHASES:,} phases, with {MAX_WEIGHTS:,} weights in all. "
            "Make several changes at one step."
        )
    return replace(plan, phases=tuple(phases[start] for start in sorted(phases)))
