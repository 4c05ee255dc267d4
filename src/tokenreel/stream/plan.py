"""A plan: settings, resolved against data. With a cursor, it determines every later batch."""

import itertools
from typing import Annotated

import msgspec

from tokenreel.errors import UsageError
from tokenreel.order.mixture import MAX_POSITION, MAX_WEIGHT
from tokenreel.store.manifest import Count
from tokenreel.stream.settings import (
    MAX_BATCH_ROWS,
    MAX_PHASES,
    MAX_QUARANTINED,
    MAX_SOURCES,
    Settings,
    check_settings,
)
from tokenreel.values import Value


class DocumentRef(Value, frozen=True, order=True):
    source: str  # its name in this run
    number: Count = 0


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

    @property
    def reference(self) -> str:
        return f"{self.dataset}:{self.source}" if self.dataset else self.source


class Phase(Value, frozen=True, kw_only=True, omit_defaults=True):
    """What changes at a position of the global order. What is left empty stays as it was."""

    start: Count = 0
    weights: tuple[Count, ...] = ()  # one for each pin
    rows: tuple[Count, ...] = ()  # how many of each pin's rows are read; by default, all
    global_batch_size: Annotated[int, msgspec.Meta(ge=0, le=MAX_BATCH_ROWS)] = 0
    revives: bool = False  # the run had ended here, inside a step, which stays short
    skip_to: Count = 0  # the steps from here up to that position are not delivered
    quarantine: tuple[DocumentRef, ...] = ()

    @property
    def reorders(self) -> bool:
        return bool(self.weights or self.global_batch_size)


class Plan(Value, frozen=True):
    settings: Settings  # with the defaults of `shuffle` and `pad_id` filled in
    pins: Annotated[tuple[Pin, ...], msgspec.Meta(min_length=1, max_length=MAX_SOURCES)]
    phases: Annotated[tuple[Phase, ...], msgspec.Meta(min_length=1, max_length=MAX_PHASES)]
    row_ids_sha256: str = ""  # in a saved state, this stands for the list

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
            and self.phases[0].weights
            and all(_fits(phase, self.pins) for phase in self.phases)
            and sum(len(phase.quarantine) for phase in self.phases) <= MAX_QUARANTINED
            and {ref.source for phase in self.phases for ref in phase.quarantine} <= set(names)
        ):
            raise UsageError("the plan is inconsistent. Use one as it was resolved or saved.")

    @property
    def names(self) -> list[str]:
        return [pin.name for pin in self.pins]

    @property
    def growing(self) -> bool:
        return any(pin.build for pin in self.pins)


def _fits(phase: Phase, pins: tuple[Pin, ...]) -> bool:
    if not phase.weights:
        return not phase.rows and phase.skip_to <= MAX_POSITION
    return (
        len(phase.weights) == len(pins)
        and 0 < sum(phase.weights) <= MAX_WEIGHT
        and len(phase.rows) in (0, len(pins))
        and phase.skip_to <= MAX_POSITION
        and all(
            rows <= pin.rows and (rows or not weight)
            for rows, pin, weight in zip(phase.rows, pins, phase.weights, strict=False)
        )
    )
