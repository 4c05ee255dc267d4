"""What loaders have reported of their runs. It is only for people, so no batch depends on it."""

import hashlib
import time
from typing import Any, NamedTuple

from tokenreel.errors import require
from tokenreel.v1 import data_pb2 as pb

_KEPT_SECONDS = 15 * 60
_MOST_RUNS = 256
_MOST_RANKS = 2**16  # of all runs
_PLAN_BYTES = 2**25  # likewise
_ASK_SECONDS = 5  # between requests for a run's plan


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
    idle: float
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
            and all(0 <= rate < 2**60 for rate in (*rates, report.idle_seconds))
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
            idle=report.idle_seconds,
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
