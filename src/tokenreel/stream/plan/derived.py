"""Other runs that are made from a run."""

from collections.abc import Collection, Iterable
from typing import Any

from msgspec.structs import replace

from tokenreel.stream.plan.listed import check_divisible
from tokenreel.stream.plan.ordering import Ordering, subset_sizes
from tokenreel.stream.plan.plan import Phase, Plan
from tokenreel.stream.plan.sources import spelled_sources
from tokenreel.stream.settings import DECLARED, Settings, scheduled_weights


def held_out_settings(ordering: Ordering, step: int, own_sources: Iterable[str]) -> dict[str, Any]:
    """A run's shape at a step, and its sources, without its mix, schedule or shuffle."""
    plan = ordering.plan
    settings = ordering.settings_at(step)
    fields = {name: getattr(settings, name) for name, s in DECLARED.items() if s.about.shape}
    sources = spelled_sources(settings)
    amended = {pin.name: str(pin.reference) for pin in plan.pins if pin.name not in sources}
    if sources or any(pin.dataset or pin.name != pin.source for pin in plan.pins):
        renamed = set(amended.values())
        sources = sources or {name: name for name in own_sources if name not in renamed}
        fields["sources"] = sources | amended
    fields["global_batch_size"] = ordering.timeline.batch_size(step)
    fields["allow_unfinished"] = settings.allow_unfinished
    return fields


def inherited_mix(settings: Settings, overrides: Collection[str]) -> list[str]:
    """The parts of a training mix that a held-out split has because `split` was overridden."""
    if settings.split == "train" or "split" not in overrides:
        return []
    mix = {
        "weights": settings.weights,
        "temperature": settings.temperature,
        "schedule": scheduled_weights(settings),
    }
    return [name for name, value in mix.items() if value and name not in overrides]


def plans_by_source(plan: Plan, global_batch_size: int, seq_len: int) -> dict[str, Plan]:
    """A run of each source alone, with all that is ever quarantined of it left out from step 0."""
    settings = plan.settings
    check_divisible(settings)
    quarantined = sorted({ref for phase in plan.phases for ref in phase.quarantine})
    sizes = subset_sizes([pin.rows for pin in plan.pins], settings.max_rows).tolist()
    plans = {}
    for pin, size in zip(plan.pins, sizes, strict=True):
        alone = replace(
            settings,
            global_batch_size=global_batch_size,
            seq_len=seq_len,
            epoch_end="partial",
            max_rows=size if settings.max_rows else None,
            sources={pin.name: str(pin.reference)},
            weights={pin.name: 1.0},
            temperature=None,
            schedule=(),
        )
        own = tuple(ref for ref in quarantined if ref.source == pin.name)
        plans[pin.name] = Plan(alone, (pin,), (Phase(weights=(1,), quarantine=own),))
    return plans
