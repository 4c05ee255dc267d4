"""Finds the other datasets that a resumed run reads.

A plan keeps a path as it was written, which may mean nothing in another folder or to a server. So
a dataset is also looked for beside the run's own. The digests say whether that is the same data.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from tokenreel.errors import MismatchError, NotFoundError, TokenreelError, UsageError
from tokenreel.store.catalog import Catalog
from tokenreel.stream.plan.pins import check_pinned
from tokenreel.stream.plan.plan import Pin, Plan
from tokenreel.stream.plan.sources import SourceRef, named_sources
from tokenreel.stream.settings import Settings
from tokenreel.wording import listed


def find_homes(catalog: Catalog, dataset: str, plan: Plan) -> dict[str, str]:
    """For each dataset that the pins name, its name in the catalog. "" is the run's own."""
    catalog.open(dataset)
    pins_in: dict[str, list[Pin]] = {}
    for pin in plan.pins:
        if pin.dataset:
            pins_in.setdefault(pin.dataset, []).append(pin)
    homes = {"": dataset}
    for written, pins in pins_in.items():
        candidates = written, catalog.beside(dataset, written)
        home = next((c for c in candidates if _has(catalog, c, pins, plan.settings.split)), None)
        try:
            catalog.open(home or written)  # if it is there, binding says how it has changed
        except (NotFoundError, UsageError):
            sources = named_sources(plan.settings) | {pin.name: pin.reference for pin in plan.pins}
            raise _not_there(written, sources) from None
        homes[written] = home or written
    return homes


def resolve_again(
    settings: Settings, resolve: Callable[[Settings], Plan], beside: Callable[[str], str]
) -> Plan:
    """Resolve the settings that a run is resumed with. Loading its state checks the digests."""
    try:
        return resolve(settings)
    except (NotFoundError, UsageError):
        sources = named_sources(settings)
        if any(reference.dataset for reference in sources.values()):
            moved = {
                name: str(SourceRef(dataset and beside(dataset), source))
                for name, (dataset, source) in sources.items()
            }
            with contextlib.suppress(TokenreelError):
                return resolve(replace(settings, sources=moved))
        raise


def _has(catalog: Catalog, dataset: str, pins: Sequence[Pin], split: str) -> bool:
    try:
        snapshot = catalog.open(dataset)
        for pin in pins:
            check_pinned(snapshot, pin, split)
    except (NotFoundError, UsageError, MismatchError):
        return False
    return True


def _not_there(dataset: str, sources: Mapping[str, SourceRef]) -> NotFoundError:
    example = (
        f"{name}={ref._replace(dataset='DATASET') if ref.dataset == dataset else ref}"
        for name, ref in sources.items()
    )
    return NotFoundError(
        f"this run reads the dataset {dataset!r}, which is neither there nor beside the main one. "
        f"Give all of its `sources` again, as {listed(example)}, where DATASET is that dataset's "
        "folder, or its name on the server."
    )
