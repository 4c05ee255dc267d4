"""A plan: settings, resolved against data. With a cursor, it determines every later batch."""

import itertools
from typing import Annotated

import msgspec

from tokenreel.errors import UsageError
from tokenreel.order.mixture import MAX_POSITION, MAX_WEIGHT
from tokenreel.store.manifest import Count
from tokenreel.stream.settings import MAX_PHASES, MAX_SOURCES, Settings, check_settings
from tokenreel.values import Value


class Pin(Value, frozen=True, kw_only=True):
    """The first `shards` shards of one source's split, and the rows that the layout cuts."""

    name: str  # in this run
    dataset: str = ""  # empty for the run's own dataset
    source: str
    shards: Count = 0
    digest: str
    tokens: Count = 0
    rows: Count = 0
    build: str = ""  # the build being followed, which may add more; empty once the size is final


class Phase(Value, frozen=True, kw_only=True):
    start: Count = 0  # a position in the global order
    weights: tuple[Count, ...]  # one for each pin


class Plan(Value, frozen=True):
    settings: Settings  # with the defaults of `shuffle` and `pad_id` filled in
    pins: Annotated[tuple[Pin, ...], msgspec.Meta(min_length=1, max_length=MAX_SOURCES)]
    phases: Annotated[tuple[Phase, ...], msgspec.Meta(min_length=1, max_length=MAX_PHASES)]

    def __post_init__(self) -> None:
        check_settings(self.settings)
        names, starts = self.names, [phase.start for phase in self.phases]
        if not (
            self.settings.shuffle
            and self.settings.pad_id is not None
            and names == sorted(set(names))
            and all(pin.rows or pin.build for pin in self.pins)
            and sum(pin.rows for pin in self.pins) <= MAX_POSITION
            and starts[0] == 0
            and all(a < b <= MAX_POSITION for a, b in itertools.pairwise(starts))
            and all(len(phase.weights) == len(names) for phase in self.phases)
            and all(0 < sum(phase.weights) <= MAX_WEIGHT for phase in self.phases)
        ):
            raise UsageError("the plan is inconsistent. Use one as it was resolved or saved.")

    @property
    def names(self) -> list[str]:
        return [pin.name for pin in self.pins]

    @property
    def growing(self) -> bool:
        return any(pin.build for pin in self.pins)
