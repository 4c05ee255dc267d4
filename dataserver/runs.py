"""What loaders have reported of their runs. It is only for people, so no batch depends on it."""

import hashlib
import itertools
import math
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tokenreel.errors import require
from tokenreel.v1 import data_pb2 as pb

_KEPT_SECONDS = 15 * 60
_SILENT_AFTER = 4  # intervals without a report
_MOST_RUNS = 256
_MOST_RANKS = 2**16  # of all runs
_PLAN_BYTES = 2**25  # likewise
_ASK_SECONDS = 5  # between requests for a run's plan
_SLOWEST = 5
_STATES = ("running", "ended", "streaming", "silent")  # where replicas disagree, the first is right


class About(NamedTuple):
    """A run, as its latest report has it."""

    job: str
    dataset: str
    split: str
    world_size: int
    max_steps: int


class Rank(NamedTuple):
    """A rank's latest report."""

    time: float
    rank: int
    step: int
    steps_per_second: float
    tokens_per_second: float
    waiting: float
    interval: float
    ended: bool
    peer: str


class _Run:
    def __init__(self, about: About) -> None:
        self.about = about
        self.ranks: dict[int, Rank] = {}
        self.heard = 0.0
        self.plan = b""  # serialized
        self.plan_sha256 = b""
        self.plan_time = 0.0
        self.asked = 0.0


class Runs:
    """One process's. Use it from the event loop alone."""

    def __init__(self) -> None:
        self._runs: dict[str, _Run] = {}  # the latest heard from is last

    def note(self, report: pb.ReportProgressRequest, peer: str) -> bool:
        """Gives whether the run's plan is wanted."""
        rates = report.steps_per_second, report.tokens_per_second, report.interval_seconds
        require(
            report.run
            and report.rank < report.world_size
            and all(0 <= rate < 2**60 for rate in rates)
            and 0 <= report.waiting <= 1,
            "a report needs a `run`, a `rank` below `world_size`, and rates of 0 or more.",
        )
        now = time.time()
        name = report.run[:64]
        texts = report.job[:64], report.dataset[:100], report.split[:16]
        about = About(*texts, report.world_size, report.max_steps)
        run = self._runs.pop(name, None)
        if not run or run.about.world_size != about.world_size:
            run = _Run(about)
        self._runs[name] = run
        run.about = about
        run.heard = now
        if report.moved:
            run.ranks.pop(report.rank, None)
            return False
        run.ranks[report.rank] = Rank(
            time=now,
            rank=report.rank,
            step=report.step,
            steps_per_second=report.steps_per_second,
            tokens_per_second=report.tokens_per_second,
            waiting=report.waiting,
            interval=report.interval_seconds,
            ended=report.ended,
            peer=peer.partition(":")[2],
        )
        if report.plan:
            run.plan = report.plan
            run.plan_sha256 = hashlib.sha256(report.plan).digest()
            run.plan_time = now
            run.asked = 0
        self._forget(now)
        wanted = run.plan_sha256 != report.plan_sha256 and now > run.asked + _ASK_SECONDS
        run.asked = now if wanted else run.asked
        return wanted

    def described(self) -> list[Any]:
        """As plain values, for `Heard.of`."""
        self._forget(time.time())
        return [
            (name, run.about, list(run.ranks.values()), run.plan_time, run.plan)
            for name, run in self._runs.items()
        ]

    def _forget(self, now: float) -> None:
        runs = self._runs
        while runs and (
            len(runs) > _MOST_RUNS
            or next(iter(runs.values())).heard < now - _KEPT_SECONDS
            or sum(len(run.ranks) for run in runs.values()) > _MOST_RANKS
            or sum(len(run.plan) for run in runs.values()) > _PLAN_BYTES
        ):
            del runs[next(iter(runs))]


class Heard(NamedTuple):
    """A run, as all of a server's processes have heard of it."""

    about: About
    ranks: dict[int, Rank]
    plan: bytes

    @classmethod
    def of(cls, described: Iterable[Sequence[Any]]) -> dict[str, "Heard"]:
        runs: dict[str, Heard] = {}
        for name, about, ranks, _, plan in sorted(described, key=lambda run: run[3]):
            known = runs[name].ranks if name in runs else {}
            for rank in map(Rank._make, ranks):
                known[rank.rank] = max(rank, known.get(rank.rank, rank))
            runs[name] = cls(About._make(about), known, plan)
        return {name: run for name, run in runs.items() if run.ranks}


def summaries(heard: dict[str, Heard], streams: Iterable[pb.Stream]) -> list[pb.Run]:
    """Each run once, with its held-out loaders inside it. Those that are going come first."""
    now = time.time()
    runs = {name: _summary(name, run, now) for name, run in heard.items()}
    ordered = sorted(runs.values(), key=lambda run: (run.state != "running", run.name))
    training = {heard[run.name].about.job: run for run in ordered[::-1] if run.split == "train"}
    shown = []
    for run in ordered:
        owner = training.get(heard[run.name].about.job, run) if run.split != "train" else run
        if owner is run:
            shown.append(run)
        else:
            owner.held_out.append(run)
    unreported: dict[str, list[pb.Stream]] = {}
    for stream in streams:
        if stream.run not in heard:
            unreported.setdefault(stream.run, []).append(stream)
    return shown + [_of_streams(name, own) for name, own in sorted(unreported.items())]


def merged(replicas: Iterable[Iterable[pb.Run]]) -> list[pb.Run]:
    """Each run once, from the summaries of replicas that each hear from some of its ranks."""
    by_name: dict[str, list[pb.Run]] = {}
    for run in itertools.chain(*replicas):
        by_name.setdefault(run.name, []).append(run)
    runs = []
    for parts in by_name.values():
        run = max(parts, key=lambda part: (-_STATES.index(part.state), part.ranks))
        alike = [part for part in parts if part.state == run.state]
        slowest = sorted((r for part in alike for r in part.slowest), key=_slowness, reverse=True)
        whole = pb.Run()
        whole.CopyFrom(run)
        whole.ranks = min(sum(part.ranks for part in alike), run.world_size)
        whole.ClearField("slowest")
        whole.slowest.extend(slowest[:_SLOWEST])
        runs.append(whole)
    return runs


def _summary(name: str, heard: Heard, now: float) -> pb.Run:
    ranks = list(heard.ranks.values())
    going = [rank for rank in ranks if not rank.ended]
    live = [rank for rank in going if not _silence(rank, now)]
    counted = live or ranks
    usual = sorted(counted, key=lambda rank: rank.step)[len(counted) // 2]
    slowest = sorted((_slow(rank, usual, now) for rank in going), key=_slowness, reverse=True)
    return pb.Run(
        name=name,
        dataset=heard.about.dataset,
        split=heard.about.split,
        state="running" if live else "silent" if len(going) == len(ranks) else "ended",
        step=usual.step,
        max_steps=heard.about.max_steps,
        tokens_per_second=usual.tokens_per_second if live else 0,
        world_size=heard.about.world_size,
        ranks=len(counted),
        age_seconds=max(now - max(rank.time for rank in ranks), 0),
        slowest=slowest[:_SLOWEST] if live else [],
    )


def _slowness(rank: pb.SlowRank) -> tuple[bool, int, float]:
    return bool(rank.silent_seconds), rank.steps_behind, rank.waiting


def _silence(rank: Rank, now: float) -> float:
    seconds = now - rank.time
    return seconds if seconds > _SILENT_AFTER * rank.interval else 0


def _slow(rank: Rank, usual: Rank, now: float) -> pb.SlowRank:
    """Ranks report at different moments, so those in step differ by an interval's steps."""
    behind = usual.step - rank.step
    explained = math.ceil(1.5 * usual.interval * usual.steps_per_second) + 1
    return pb.SlowRank(
        rank=rank.rank,
        step=rank.step,
        steps_behind=behind if behind > explained else 0,
        waiting=rank.waiting,
        silent_seconds=_silence(rank, now),
        peer=rank.peer,
    )


def _of_streams(name: str, streams: list[pb.Stream]) -> pb.Run:
    return pb.Run(
        name=name,
        dataset=streams[0].dataset,
        split=streams[0].split,
        state="streaming",
        step=statistics.median_high(stream.step for stream in streams),
        tokens_per_second=sum(stream.tokens_per_second for stream in streams),
        world_size=streams[0].world_size,
        ranks=len({stream.rank for stream in streams}),
        age_seconds=min(stream.idle_seconds for stream in streams),
    )
