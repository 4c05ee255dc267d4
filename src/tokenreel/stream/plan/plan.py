"""A plan: settings, resolved against data. With a cursor, it determines every later batch."""

import functools
import itertools
from typing import Annotated

import msgspec

from tokenreel.errors import require
from tokenreel.order.mixture import MAX_POSITION, MAX_WEIGHT
from tokenreel.order.timeline import Skip
from tokenreel.store.manifest import Count
from tokenreel.stream.plan.sources import SourceRef
from tokenreel.stream.settings import (
    MAX_BATCH_ROWS,
    MAX_PHASES,
    MAX_PIECES,
    MAX_QUARANTINED,
    MAX_SOURCES,
    Settings,
)
from tokenreel.values import Value, digest

_InGroup = Annotated[int, msgspec.Meta(ge=0, lt=MAX_PIECES)]


class Steps(Value, frozen=True):
    """The steps from `start` up to, and without, `stop`."""

    start: Count = 0
    stop: Count = 0

    @property
    def range(self) -> range:
        return range(self.start, self.stop)


class DocumentRef(Value, frozen=True, order=True):
    """The name of one document of a run."""

    source: str = ""  # its name in the run
    number: Count = 0  # in that source's split, from 0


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
    masked: bool = False  # it has loss masks

    @classmethod
    def naming(cls, name: str, reference: SourceRef) -> "Pin":
        """One that names a source, and pins none of it yet."""
        return cls(name=name, dataset=reference.dataset, source=reference.source, digest="")

    @property
    def reference(self) -> SourceRef:
        return SourceRef(self.dataset, self.source)

    @property
    def growing(self) -> bool:
        return bool(self.build)

    @property
    def barren(self) -> bool:
        """It has no rows, and never will."""
        return not self.rows and not self.growing


class Phase(Value, frozen=True, kw_only=True, omit_defaults=True):
    """What changes at a position of the global order. What is left empty stays as it was.

    With `max_seq_len`, several steps share their positions. A skip or a quarantine may start or end
    among those, but nothing else can.
    """

    start: Count = 0
    weights: tuple[Count, ...] = ()  # (pins,)
    rows: tuple[Count, ...] = ()  # (pins,) how many of each one's rows are read; by default, all
    global_batch_size: Annotated[int, msgspec.Meta(ge=0, le=MAX_BATCH_ROWS)] = 0
    seq_len: Count = 0
    revives: bool = False  # the run had ended here, inside a step, which stays short
    skip_to: Count = 0  # the steps from here up to that position are not delivered
    quarantine: tuple[DocumentRef, ...] = ()
    steps_before: _InGroup = 0  # how many of the steps at `start` come before it
    steps_after: _InGroup = 0  # how many of those that end at `skip_to` are delivered after all

    @property
    def place(self) -> tuple[int, int]:
        """What phases are sorted by."""
        return self.start, self.steps_before

    @property
    def reorders(self) -> bool:
        return bool(self.weights or self.global_batch_size or self.seq_len)

    @property
    def skip(self) -> Skip:
        return Skip(range(self.start, self.skip_to), self.steps_before, self.steps_after)


class Plan(Value, frozen=True, dict=True):
    """All that determines a run's batches: its settings, its data by hash, and its phases."""

    settings: Settings  # with the defaults of `shuffle` and `pad_id` filled in
    pins: Annotated[tuple[Pin, ...], msgspec.Meta(min_length=1, max_length=MAX_SOURCES)]
    phases: Annotated[tuple[Phase, ...], msgspec.Meta(min_length=1, max_length=MAX_PHASES)]
    row_ids_sha256: str = ""  # in a saved state, this stands for the list

    def __post_init__(self) -> None:
        names = self.names
        places = [phase.place for phase in self.phases]
        require(
            self.settings.shuffle
            and self.settings.pad_id is not None
            and names == sorted(set(names))
            and not any(pin.barren for pin in self.pins)
            and sum(pin.rows for pin in self.pins) <= MAX_POSITION
            and places[0] == (0, 0)
            and all(a < b and b[0] <= MAX_POSITION for a, b in itertools.pairwise(places))
            and all(_suits(phase, self.settings) for phase in self.phases)
            and self.phases[0].weights
            and all(_fits(phase, self.pins) for phase in self.phases)
            and sum(len(phase.quarantine) for phase in self.phases) <= MAX_QUARANTINED
            and {ref.source for phase in self.phases for ref in phase.quarantine} <= set(names),
            "the plan is inconsistent. Use one as it was resolved or saved.",
        )

    @property
    def names(self) -> list[str]:
        """Of the run's sources, sorted. A source's number is its place here."""
        return [pin.name for pin in self.pins]

    @property
    def growing(self) -> bool:
        """It follows a build, which had not finished when the pins were made."""
        return any(pin.growing for pin in self.pins)

    @functools.cached_property
    def masked(self) -> bool:
        """Some source has loss masks."""
        return any(pin.masked for pin in self.pins)

    @functools.cached_property
    def key(self) -> str:
        """The same for equal plans, and only for those."""
        return digest(self)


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


def _suits(phase: Phase, settings: Settings) -> bool:
    if not (longest := settings.max_seq_len):
        return not (phase.seq_len or phase.steps_before or phase.steps_after)
    pieces, spare = divmod(longest, phase.seq_len or longest)
    return not spare and pieces <= MAX_PIECES and not (phase.steps_before and phase.reorders)
