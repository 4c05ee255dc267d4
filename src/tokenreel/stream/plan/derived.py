"""Other runs that are made from a run."""

from msgspec.structs import replace

from tokenreel.stream.plan.listed import check_divisible
from tokenreel.stream.plan.ordering import subset_sizes
from tokenreel.stream.plan.plan import Phase, Plan


def plans_by_source(plan: Plan, global_batch_size: int) -> dict[str, Plan]:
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
