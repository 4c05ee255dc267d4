"""New weights for a run, with the sources and the appended data that they take in."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from tokenreel.errors import UnavailableError, UsageError
from tokenreel.order.mixture import integer_weights
from tokenreel.stream.amend.amendment import Amendment
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.plan.pins import check_boundaries, first_pin, too_small
from tokenreel.stream.plan.plan import Phase, Pin, Plan
from tokenreel.stream.plan.resolve import by_size, chosen_sources
from tokenreel.stream.plan.sources import SourceRef, named_sources
from tokenreel.stream.plan.vocabularies import check_same_vocabulary
from tokenreel.stream.settings import (
    MAX_SOURCES,
)


def remixed(bound: BoundPlan, change: Amendment, phase: Phase) -> tuple[Plan, Phase]:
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
