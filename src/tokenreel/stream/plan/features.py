"""What a run needs that release 0.1 does not have. Older code must refuse such a run, not guess."""

from typing import Any

from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.settings import DECLARED, Settings
from tokenreel.values import plain

# Each setting that has been added since is a feature, of the same name.
_ADDED_SETTINGS = [name for name, setting in DECLARED.items() if setting.about.added]

COUNT_TARGETS = "count_targets"  # a server answers CountTargets
FORECAST = "forecast"  # it answers ForecastRun
LOCATE_MANY = "locate_many"  # its LocateDocument takes `wanted`
RAMPS = "ramps"  # a schedule or an amendment has a ramp, or an amendment has a schedule
RUNS = "runs"  # it answers ListRuns
MASKS = "masks"  # a source has loss masks
FEATURES = frozenset([*_ADDED_SETTINGS, COUNT_TARGETS, FORECAST, LOCATE_MANY, MASKS, RAMPS, RUNS])


def needed_by(run: Settings | Plan) -> frozenset[str]:
    """The features without which this run's batches would be different."""
    if isinstance(run, Plan):
        return needed_by(run.settings) | ({MASKS} if run.masked else set())
    changed = (name for name in _ADDED_SETTINGS if getattr(run, name) != DECLARED[name].default)
    return frozenset([*changed, *(RAMPS for change in run.schedule if change.ramp)])


def stated(settings: Settings) -> dict[str, Any]:
    """As plain values, without the added settings that are not used, so that 0.1 can read them."""
    unused = set(_ADDED_SETTINGS) - needed_by(settings)
    return {name: value for name, value in plain(settings).items() if name not in unused}
