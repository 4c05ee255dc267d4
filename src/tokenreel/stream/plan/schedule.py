"""Turns a change, at once or as a ramp, into phases. Schedules and amendments both come here."""

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from tokenreel.arrays import ceil_div
from tokenreel.errors import require
from tokenreel.order.epochs import Epochs
from tokenreel.order.mixture import MAX_POSITION, integer_weights
from tokenreel.order.timeline import Timeline
from tokenreel.stream.plan.ordering import Ordering, make_timeline
from tokenreel.stream.plan.plan import Phase
from tokenreel.stream.settings import MAX_PHASES, MAX_WEIGHTS, Change, Ramp, Settings, whole_seq_len

MOST_STAIRS = 32  # phases in a ramp
_SHARE_UNITS = 10**9  # to which a stair's weights are rounded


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
        self._timeline: Timeline | None = None

    @property
    def timeline(self) -> Timeline:
        """Made when it is needed. A run that follows a build may not have a whole step yet."""
        self._timeline = self._timeline or make_timeline(self._settings, self.all, self._epochs)
        return self._timeline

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
            self._timeline = None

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
        if not timing.ramp:
            self.add(target)
            return [target.start]
        first = self.timeline.step_from(target.start)
        self.add(Phase(start=target.start, seq_len=target.seq_len))
        starts = [target.start] if target.seq_len else []
        was = self.weights_at(target.start), self.timeline.batch_size(first)
        for done, weights, size in _stairs(*was, target, timing.ramp.rows):
            starts.append(self.boundary(max(self.step_in(timing, done), first)))
            self.add(Phase(start=starts[-1], weights=weights, global_batch_size=size))
        return starts

    def _seq_len(self, run: range) -> int:
        return whole_seq_len(self._settings) // len(self.timeline.group(run.start))

    def _tokens(self, run: range) -> int:
        return self.timeline.rows(run) * self._seq_len(run)


class Scheduled(NamedTuple):
    """The phases that a run's own schedule makes."""

    phases: tuple[Phase, ...]
    entries: dict[int, int]  # by position: the last entry that starts or has a stair there


def scheduled(
    settings: Settings, names: Sequence[str], weights: tuple[int, ...], epoch_rows: int
) -> Scheduled:
    """For a run that starts with these weights, and with epochs of that many rows."""
    phases = Phases(settings, [Phase(weights=weights)], Epochs([(0, epoch_rows)]))
    entries: dict[int, int] = {}
    indexes = itertools.count()

    def apply(change: Change, timing: Timing) -> Phases:
        mix = [change.weights.get(name, 0) for name in names] if change.weights else []
        target = Phase(
            start=phases.boundary(timing.step),
            weights=integer_weights(mix) if mix else (),
            global_batch_size=change.global_batch_size or 0,
            seq_len=change.seq_len or 0,
        )
        entries.update(dict.fromkeys([target.start, *phases.move(target, timing)], next(indexes)))
        return phases

    apply_in_turn(settings.schedule, phases, apply)
    return Scheduled(phases.all, entries)


def first_scheduled(ordering: Ordering) -> Scheduled:
    """What the schedule made of a run that may since have been amended. Positions never move."""
    plan = ordering.plan
    epoch_rows = len(ordering.timeline.epochs.span(0))
    return scheduled(plan.settings, plan.names, plan.phases[0].weights, epoch_rows)


def apply_in_turn(
    schedule: Sequence[Change],
    phases: Phases,
    apply: Callable[[Change, Timing], Phases],
    earliest: int = 0,
) -> None:
    """An entry's step depends on the entries before it, so `apply` gives the phases so far."""
    for number, change in enumerate(schedule, 1):
        tokens = int(change.tokens or 0)
        step = phases.step_after(tokens) if tokens else change.step or earliest
        require(
            step >= earliest,
            f"each entry of the schedule must fall in a later step than the change before it, and "
            f"not within its ramp. Check entry {number}: it falls in step {step:,}, which is "
            f"before step {earliest:,}. Steps and tokens count from the start of the run.",
        )
        timing = Timing(step, change.ramp, tokens)
        phases = apply(change, timing)
        earliest = phases.step_in(timing, Fraction(1)) if change.ramp else step + 1


def is_one_stair(first: int, last: int, ramp: Ramp) -> bool:
    """Whether a ramp between two batch sizes has no size between them."""
    return bool(ramp) and not ramp.rows and abs(last - first) == math.gcd(first, last)


def _stairs(
    weights: tuple[int, ...], size: int, target: Phase, rows: int | None = None
) -> list[tuple[Fraction, tuple[int, ...], int]]:
    """For each stair: the part of the ramp that is done, and its weights or its batch size.

    The batch size moves by `rows`, or else by what divides both ends, and so suits the same ranks.

    >>> [(str(done), size) for done, _, size in _stairs((1,), 8, Phase(global_batch_size=32))]
    [('1/3', 16), ('2/3', 24), ('1', 32)]
    """
    stairs = []
    for stair in range(1, MOST_STAIRS + 1) if target.weights else ():
        done = Fraction(stair, MOST_STAIRS)
        stairs.append((done, _between(weights, target.weights, done), 0))
    if last := target.global_batch_size:
        unit = rows or math.gcd(size, last)
        units, spare = divmod(last - size, unit)
        require(not spare, f"ramp_rows={unit} must divide the change from {size} to {last} rows.")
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
