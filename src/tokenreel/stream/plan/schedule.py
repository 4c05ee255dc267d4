"""Turns a change, at once or as a ramp, into phases. Schedules and amendments both come here."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from tokenreel.arrays import ceil_div
from tokenreel.errors import require
from tokenreel.order.epochs import Epochs
from tokenreel.order.mixture import MAX_POSITION, integer_weights
from tokenreel.stream.plan.ordering import make_timeline
from tokenreel.stream.plan.plan import Phase
from tokenreel.stream.settings import MAX_PHASES, MAX_WEIGHTS, Change, Settings

MOST_STAIRS = 32  # phases in a ramp
_SHARE_UNITS = 10**9  # to which a stair's weights are rounded


class Ramp(NamedTuple):
    """How long a change takes. With neither, it is made at once."""

    steps: int | None = None
    tokens: int | None = None


class Timing(NamedTuple):
    """When a change was asked for, before it is made to wait for the end of a group."""

    step: int
    ramp: Ramp = Ramp()
    tokens: int = 0  # if it was asked for at a count of them


class Phases:
    """A run's phases while more are being added, with the timeline that they make."""

    def __init__(self, settings: Settings, phases: Sequence[Phase], epochs: Epochs) -> None:
        self._settings = settings
        self._epochs = epochs
        self._by_place = {phase.place: phase for phase in phases}
        self.timeline = make_timeline(settings, phases, epochs)

    @property
    def all(self) -> tuple[Phase, ...]:
        return tuple(self._by_place[place] for place in sorted(self._by_place))

    def add(self, new: Phase) -> None:
        """One that starts with another is merged into it, so amending twice changes nothing."""
        old = self._by_place.get(new.place, Phase(start=new.start, steps_before=new.steps_before))
        longer_skip = max(old, new, key=lambda phase: (phase.skip_to, -phase.steps_after))
        merged = Phase(
            start=new.start,
            steps_before=new.steps_before,
            weights=new.weights or old.weights,
            rows=new.rows or old.rows,
            global_batch_size=new.global_batch_size or old.global_batch_size,
            seq_len=new.seq_len or old.seq_len,
            revives=new.revives or old.revives,
            skip_to=longer_skip.skip_to,
            steps_after=longer_skip.steps_after,
            quarantine=tuple(sorted({*old.quarantine, *new.quarantine})),
        )
        if merged == old:
            return
        self._by_place[new.place] = merged
        weights = sum(len(phase.weights) for phase in self._by_place.values())
        require(
            len(self._by_place) <= MAX_PHASES and weights <= MAX_WEIGHTS,
            f"a run can have at most {MAX_PHASES:,} phases, with {MAX_WEIGHTS:,} weights in all, "
            f"and a ramp takes up to {MOST_STAIRS}. Make several changes at one step.",
        )
        if new.global_batch_size or new.seq_len or new.revives:
            self.timeline = make_timeline(self._settings, self.all, self._epochs)

    def boundary(self, step: int) -> int:
        """The position of the first group that starts at or after a step."""
        group = self.timeline.group(step)
        start = self.timeline.start(step if step == group.start else group.stop)
        require(
            start <= MAX_POSITION, f"a run has at most {MAX_POSITION:,} rows. Change it sooner."
        )
        return start

    def step_after(self, tokens: int) -> int:
        """The first step with at least this many tokens before it."""
        timeline = self.timeline
        for run in timeline.delivered(range(timeline.steps)):
            if tokens <= self._tokens(run):
                return timeline.step_after_rows(run.start, ceil_div(tokens, self._seq_len(run)))
            tokens -= self._tokens(run)
        return timeline.steps + MAX_POSITION

    def step_in(self, timing: Timing, done: Fraction) -> int:
        """Where a part of a ramp is done."""
        step, ramp, tokens = timing
        if not ramp.tokens:
            return step + math.ceil(done * (ramp.steps or 0))
        tokens = tokens or sum(map(self._tokens, self.timeline.delivered(range(step))))
        return self.step_after(tokens + math.ceil(done * ramp.tokens))

    def weights_at(self, position: int) -> tuple[int, ...]:
        return next(p.weights for p in reversed(self.all) if p.weights and p.start <= position)

    def move(self, target: Phase, timing: Timing) -> list[int]:
        """Go to a phase's weights and batch size, from its start on. Its length applies at once.

        Gives the position of each phase that this takes.
        """
        if not any(timing.ramp):
            self.add(target)
            return [target.start]
        first = self.timeline.step_from(target.start)
        self.add(Phase(start=target.start, seq_len=target.seq_len))
        starts = [target.start] if target.seq_len else []
        was = self.weights_at(target.start), self.timeline.batch_size(first)
        for done, weights, size in _stairs(*was, target):
            starts.append(self.boundary(max(self.step_in(timing, done), first)))
            self.add(Phase(start=starts[-1], weights=weights, global_batch_size=size))
        return starts

    def _seq_len(self, run: range) -> int:
        return self._settings.whole_seq_len // len(self.timeline.group(run.start))

    def _tokens(self, run: range) -> int:
        return self.timeline.rows(run) * self._seq_len(run)


def apply_in_turn(
    schedule: Sequence[Change], phases: Phases, apply: Callable[[Change, Timing], Phases]
) -> None:
    """An entry's step depends on the entries before it, so `apply` gives the phases so far."""
    earliest = 0
    for number, change in enumerate(schedule, 1):
        tokens = int(change.tokens or 0)
        step = phases.step_after(tokens) if tokens else change.step or 0
        require(
            step >= earliest,
            "each entry of the schedule must fall in a later step than the one before it, and not "
            f"within its ramp. Check entry {number}, which falls in step {step:,}.",
        )
        timing = Timing(step, Ramp(change.ramp_steps, int(change.ramp_tokens or 0)), tokens)
        phases = apply(change, timing)
        earliest = phases.step_in(timing, Fraction(1)) if change.ramps else step + 1


def _stairs(
    weights: tuple[int, ...], size: int, target: Phase
) -> list[tuple[Fraction, tuple[int, ...], int]]:
    """For each stair: the part of the ramp that is done, and its weights or its batch size.

    Batch sizes are multiples of what divides the first and the last, so they suit the same ranks.

    >>> [(str(done), size) for done, _, size in _stairs((1,), 8, Phase(global_batch_size=32))]
    [('1/3', 16), ('2/3', 24), ('1', 32)]
    """
    stairs = []
    for stair in range(1, MOST_STAIRS + 1) if target.weights else ():
        done = Fraction(stair, MOST_STAIRS)
        stairs.append((done, _between(weights, target.weights, done), 0))
    if last := target.global_batch_size:
        unit = math.gcd(size, last)
        units = (last - size) // unit
        count = min(abs(units), MOST_STAIRS) or 1
        for done in (Fraction(stair, count) for stair in range(1, count + 1)):
            stairs.append((done, (), size + unit * int(done * units)))
    return sorted(stairs)


def _between(old: tuple[int, ...], new: tuple[int, ...], done: Fraction) -> tuple[int, ...]:
    """
    >>> _between((1, 0), (1, 1), Fraction(1, 2))
    (3, 1)
    """
    if done == 1:
        return new
    old_unit, new_unit = (1 - done) / sum(old), done / sum(new)
    shares = (a * old_unit + b * new_unit for a, b in zip(old, new, strict=True))
    return integer_weights([math.ceil(share * _SHARE_UNITS) for share in shares])
