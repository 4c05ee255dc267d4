"""What can be changed in a run, and the result."""

from typing import Annotated

import msgspec
from msgspec.structs import force_setattr

from tokenreel.errors import require
from tokenreel.parsing import parse_count
from tokenreel.store.manifest import Count
from tokenreel.stream.plan.features import RAMPS
from tokenreel.stream.plan.plan import DocumentRef, Plan, Steps
from tokenreel.stream.settings import (
    MAX_PHASES,
    BatchSize,
    Change,
    Length,
    Ramp,
    check_weights,
)
from tokenreel.values import Value


class Schedule(Value, frozen=True):
    """What takes the place of all later changes of weights, batch size and length."""

    entries: Annotated[tuple[Change, ...], msgspec.Meta(max_length=MAX_PHASES)] = ()


class Amendment(Value, frozen=True, kw_only=True):
    """Changes to a run, from `step` on. They are the arguments of `Loader.amend`."""

    step: Count = 0
    weights: dict[str, float] | None = None
    temperature: float | None = None
    sources: dict[str, str] = {}
    global_batch_size: BatchSize | None = None
    seq_len: Length | None = None
    ramp_steps: Annotated[int, msgspec.Meta(ge=1, le=2**48)] | None = None
    ramp_tokens: int | float | str | None = None
    ramp_rows: BatchSize | None = None
    schedule: Schedule | None = None
    skip: Steps | None = None
    quarantine: tuple[DocumentRef, ...] = ()
    cut_conversations: bool = False

    def __post_init__(self) -> None:
        if self.weights is not None:  # here, since a message cannot tell no weights from none given
            check_weights(self.weights)
        if self.ramp_tokens is not None:
            force_setattr(self, "ramp_tokens", parse_count(self.ramp_tokens))
        self.ramp.check(self.remixes, self.global_batch_size)

    def check(self) -> None:
        """Once it is complete: a loader adds the documents that it was given by id."""
        require(
            self.reorders
            or self.schedule
            or self.skip
            or self.quarantine
            or self.cut_conversations,
            "there is nothing to change. Give weights, a temperature, a global_batch_size, a "
            "seq_len, a schedule, steps to skip, or documents to quarantine.",
        )
        entries = self.schedule.entries if self.schedule else ()
        mixes = [mix for mix in (self.weights, *(entry.weights for entry in entries)) if mix]
        require(
            mixes or self.temperature or not self.sources,
            "a new source needs a share of the mix. Give `weights` too.",
        )
        for name in sorted(self.sources) if not self.temperature else ():
            weighted = any(name in mix for mix in mixes)
            require(weighted, f"source {name!r} has no weight. Add it to `weights`.")

    @property
    def remixes(self) -> bool:
        return self.weights is not None or self.temperature is not None

    @property
    def reorders(self) -> bool:
        return bool(self.remixes or self.global_batch_size or self.seq_len)

    @property
    def ramp(self) -> Ramp:
        return Ramp(self.ramp_steps, int(self.ramp_tokens or 0), self.ramp_rows)

    @property
    def features(self) -> set[str]:
        """Those that a server needs for it."""
        needed = {
            "cut_conversations": self.cut_conversations,
            "max_seq_len": self.seq_len,
            RAMPS: self.ramp or self.schedule is not None,
        }
        return {feature for feature, used in needed.items() if used}


class Amended(Value, frozen=True):
    """The plan to read from now."""

    plan: Plan
    step: int = 0  # the first that differs
