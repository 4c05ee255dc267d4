"""Makes a run's indexes before the run, with workers of the caller's choosing."""

from tokenreel.store.catalog import Catalog
from tokenreel.store.indexes.indexes import Submit
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.plan.homes import find_homes
from tokenreel.stream.plan.pins import array_to_index
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.resolve import choose
from tokenreel.stream.settings import Settings


def prepare_indexes(catalog: Catalog, dataset: str, run: Settings | Plan, submit: Submit) -> None:
    if isinstance(run, Plan):
        settings, pins = run.settings, list(run.pins)
        homes = find_homes(catalog, dataset, run)
        snapshots = {name: catalog.open(home) for name, home in homes.items()}
    else:
        settings, pins, _, snapshots = choose(catalog, dataset, run)
    if array := array_to_index(snapshots, pins, settings):
        LAYOUTS[settings.layout].prepare(array, settings, submit)
