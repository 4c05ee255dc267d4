"""A run's phases, as people want to see them."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from tokenreel.stream.plan.ordering import Ordering
from tokenreel.stream.plan.orderings import ordering_of
from tokenreel.stream.plan.plan import Phase, Plan
from tokenreel.values import Value
from tokenreel.wording import listed


class Milestone(Value, frozen=True):
    """What changes at one step of a run. The first has all that the run begins with.

    `changes` has some of `seq_len`, `global_batch_size`, `weights` (as shares), `rows` (the size of
    each source that joins or has grown), `skip` (a start and a stop) and `quarantine` (documents).
    """

    step: int
    tokens: int  # delivered before it, counting any padding
    changes: dict[str, Any]


def history(ordering: Ordering) -> list[Milestone]:
    """Without what changes nothing, or would come after the run's end."""
    timeline = ordering.timeline
    present = {"seq_len": ordering.seq_len(0), "global_batch_size": timeline.batch_size(0)}
    by_step: dict[int, dict[str, Any]] = {0: dict(present)}
    for step, name, value in _changes(ordering):
        if step < timeline.steps and present.get(name) != value:
            by_step.setdefault(step, {})[name] = present[name] = value
    return [Milestone(s, ordering.tokens(range(s)), by_step[s]) for s in sorted(by_step)]


def mix_at(plan: Plan, step: int) -> dict[str, float]:
    """Each source's share of the rows, without those that have run out and left the mix."""
    ordering = ordering_of(plan)
    timeline = ordering.timeline
    begun = (p for p in plan.phases[::-1] if p.weights and timeline.step_touching(p.start) <= step)
    phase = next(begun, plan.phases[0])
    if plan.settings.on_exhausted == "renormalize" and step < timeline.steps and not plan.growing:
        left = ordering.counts(timeline.start(step)) < ordering.supply()
        weights = tuple(w if more else 0 for w, more in zip(phase.weights, left, strict=True))
        phase = replace(phase, weights=weights)
    return shares(plan.names, phase)


def described(name: str, value: Any) -> str:
    """One of a milestone's changes, in words."""
    if name == "weights":
        return f"weights {listed(f'{source} {share:.1%}' for source, share in value.items())}"
    if name == "rows":
        sizes = (f"{source}, now {rows:,} rows" for source, rows in value.items())
        return f"takes in {listed(sizes)}"
    if name == "quarantine":
        return f"quarantine {listed((f'{source}:{number}' for source, number in value), most=3)}"
    return f"skip steps {value[0]}:{value[1]}" if name == "skip" else f"{name} {value}"


def _changes(ordering: Ordering) -> Iterator[tuple[int, str, Any]]:
    plan = ordering.plan
    timeline = ordering.timeline
    sizes = plan.phases[0].rows
    for phase in plan.phases:
        step = ordering.step_of(phase)
        mixed_from = timeline.step_touching(phase.start)  # earlier, if steps were regrouped since
        if phase.seq_len:
            yield step, "seq_len", phase.seq_len
        if phase.global_batch_size:
            yield step, "global_batch_size", phase.global_batch_size
        if phase.weights:
            yield mixed_from, "weights", shares(plan.names, phase)
        grown = zip(plan.names, sizes, phase.rows, strict=False)
        if rows := {name: now for name, was, now in grown if now > was}:
            yield mixed_from, "rows", rows
            sizes = tuple(map(max, sizes, phase.rows))
        if phase.skip_to:
            skipped = timeline.steps_of(phase.skip)
            yield skipped.start, "skip", (skipped.start, skipped.stop)
        if phase.quarantine:
            yield step, "quarantine", [(ref.source, ref.number) for ref in phase.quarantine]


def shares(names: list[str], phase: Phase) -> dict[str, float]:
    total = sum(phase.weights)
    return {name: w / total for name, w in zip(names, phase.weights, strict=True) if w}
