"""Makes a plan from settings: chooses and pins the sources, and fixes the weights."""

from collections.abc import Mapping, Sequence
from decimal import Context, Decimal
from typing import NamedTuple

from msgspec.structs import replace

from tokenreel.errors import NotFoundError, require
from tokenreel.order.mixture import integer_weights
from tokenreel.store.catalog import Catalog
from tokenreel.store.manifest import Build
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.plan import following, listed
from tokenreel.stream.plan.ordering import subset_sizes
from tokenreel.stream.plan.orderings import ordering_of
from tokenreel.stream.plan.pins import first_pin, index_together, pinned_build, too_small
from tokenreel.stream.plan.plan import Phase, Pin, Plan
from tokenreel.stream.plan.schedule import scheduled
from tokenreel.stream.plan.sources import SourceRef, named_sources, spelled_sources
from tokenreel.stream.plan.vocabularies import check_same_vocabulary
from tokenreel.stream.settings import MAX_WEIGHTS, Settings, scheduled_weights
from tokenreel.wording import suggest

Weights = Mapping[str, float]


class Chosen(NamedTuple):
    """The sources of a new run, before they are pinned."""

    settings: Settings  # with their defaults filled in
    pins: list[Pin]
    weights: Weights | None
    snapshots: dict[str, Snapshot]  # by the name that a pin gives


def resolve(catalog: Catalog, dataset: str, settings: Settings) -> Plan:
    """The plan of a new run, on the data as it is now."""
    settings, unpinned, weights, snapshots = choose(catalog, dataset, settings)
    index_together(snapshots, unpinned, settings)
    pins = [first_pin(snapshots[pin.dataset], pin, settings) for pin in unpinned]
    pins = _with_rows(pins, settings)
    plan = Plan(settings, tuple(pins), _phases(pins, weights, settings))
    ordering_of(plan)  # refuses a plan that has no steps, or lists rows that do not exist
    return plan


def choose(catalog: Catalog, dataset: str, settings: Settings) -> Chosen:
    main = catalog.open(dataset)
    settings = _with_defaults(settings, main)
    build = pinned_build(main, settings)
    offered = named_sources(settings) or {name: SourceRef("", name) for name in build.sources}
    weights = settings.weights or _recipe_weights(build, offered, settings)
    offered = listed.sources_listed(settings, offered)
    names = chosen_sources(offered, weights, scheduled_weights(settings))
    unpinned = [Pin.naming(name, offered[name]) for name in names]

    snapshots = {"": main}
    for pin in unpinned:
        if pin.dataset not in snapshots:
            snapshots[pin.dataset] = catalog.open(pin.dataset)
            check_same_vocabulary(main, snapshots[pin.dataset])
    require(
        len(unpinned) * (len(settings.schedule) + 1) <= MAX_WEIGHTS,
        f"sources times phases can be at most {MAX_WEIGHTS:,}. Use fewer.",
    )
    return Chosen(settings, unpinned, weights, snapshots)


def chosen_sources(
    offered: Mapping[str, SourceRef], weights: Weights | None, scheduled: Sequence[Weights]
) -> list[str]:
    """The sources that have a weight above zero at some time, by name."""
    chosen = set()
    for mix in (weights or dict.fromkeys(offered, 1), *scheduled):
        for name, weight in mix.items():
            if name not in offered:
                hint = suggest(name, offered)
                raise NotFoundError(f"the weights name {name!r}, which is not a source. {hint}")
            if weight:
                chosen.add(name)
    require(chosen, "the recipe gives these sources no weight. Pass `weights`.")
    return sorted(chosen)


def by_size(sizes: list[int], temperature: float) -> tuple[int, ...]:
    """Whole weights in the ratio of `size ** (1 / temperature)`.

    >>> by_size([900, 100], temperature=1)
    (9, 1)
    """
    if temperature == 1:
        return integer_weights(sizes)
    # Decimal, because the C library's pow may differ between machines in its last bit.
    exact = Context(prec=30)
    power = exact.divide(1, Decimal(str(temperature)))
    largest = max(sizes)
    shares = (exact.power(exact.divide(size, largest), power) for size in sizes)
    return integer_weights([max(round(exact.multiply(share, 10**12)), 1) for share in shares])


def _is_ordinary_training(settings: Settings) -> bool:
    """Only such a run is shuffled and weighted by default."""
    return settings.split == "train" and listed.takes_defaults(settings)


def _with_defaults(settings: Settings, main: Snapshot) -> Settings:
    shuffle = following.best_shuffle(settings) if _is_ordinary_training(settings) else "none"
    return replace(
        settings,
        shuffle=settings.shuffle or shuffle,
        pad_id=(main.info.eos_id or 0) if settings.pad_id is None else settings.pad_id,
        sources=spelled_sources(settings) or None,
    )


def _recipe_weights(
    build: Build, offered: Mapping[str, SourceRef], settings: Settings
) -> Weights | None:
    applies = _is_ordinary_training(settings) and not settings.temperature
    if not applies or not build.weights or len(offered) == 1:
        return None
    for reference in offered.values():
        require(
            not reference.dataset,
            f"the recipe has weights, but none for {str(reference)!r}. Give `weights` for all "
            "sources, or temperature=1 to weigh them by size.",
        )
    return {name: build.weights.get(reference.source, 1) for name, reference in offered.items()}


def _with_rows(pins: list[Pin], settings: Settings) -> list[Pin]:
    """A held-out split goes without its empty sources, unless they were given weights."""
    barren = [pin for pin in pins if pin.barren]
    weighted = settings.weights or scheduled_weights(settings)
    if barren and (settings.split == "train" or weighted or len(barren) == len(pins)):
        raise too_small(max(barren, key=lambda pin: pin.tokens), settings)
    return [pin for pin in pins if not pin.barren]


def _phases(pins: list[Pin], weights: Weights | None, settings: Settings) -> tuple[Phase, ...]:
    names = [pin.name for pin in pins]
    sizes = subset_sizes([pin.rows or 1 for pin in pins], settings.max_rows).tolist()
    if weights:
        first = integer_weights([weights.get(name, 0) for name in names])
    else:
        following.check_sizes_known(pins)
        first = by_size(sizes, settings.temperature or 1)
    return scheduled(settings, names, first, listed.epoch_rows(settings, sum(sizes))).phases
