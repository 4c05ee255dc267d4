"""Finds the other datasets that a run's `sources` name."""

from collections.abc import Sequence

from tokenreel.errors import MismatchError, NotFoundError, UsageError
from tokenreel.store.catalog import Catalog
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.plan.pins import check_pinned
from tokenreel.stream.plan.plan import Pin, Plan


def open_other(catalog: Catalog, pin: Pin) -> Snapshot:
    """The dataset that a pin names, just as it is written."""
    try:
        return catalog.open(pin.dataset)
    except (NotFoundError, UsageError):
        raise NotFoundError(
            f"source {pin.name!r} is in the dataset {pin.dataset!r}, which is not there. Give "
            f"`sources` with {pin.name!r} as DATASET:{pin.source}, where DATASET is its folder, or "
            "its name on the server."
        ) from None


def find_homes(catalog: Catalog, dataset: str, plan: Plan) -> dict[str, str]:
    """For each dataset that the pins name, its name in the catalog. "" is the run's own.

    A plan keeps a path as it was written, which may mean nothing in another folder or to a server.
    So it is also looked for beside the run's own dataset. The digests say if that is the same data.
    """
    catalog.open(dataset)
    pins_in: dict[str, list[Pin]] = {}
    for pin in plan.pins:
        if pin.dataset:
            pins_in.setdefault(pin.dataset, []).append(pin)
    homes = {"": dataset}
    for written, pins in pins_in.items():
        candidates = written, catalog.beside(dataset, written)
        home = next((c for c in candidates if _has(catalog, c, pins, plan.settings.split)), None)
        if home is None:
            open_other(catalog, pins[0])  # if it is there, binding says how it has changed
        homes[written] = home or written
    return homes


def _has(catalog: Catalog, dataset: str, pins: Sequence[Pin], split: str) -> bool:
    try:
        snapshot = catalog.open(dataset)
        for pin in pins:
            check_pinned(snapshot, pin, split)
    except (NotFoundError, UsageError, MismatchError):
        return False
    return True
