"""Sums up the reports of a run's ranks, over a server's processes and over replicas."""

import itertools
import math
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tokenreel.dataserver.runs import About, Rank
from tokenreel.v1 import data_pb2 as pb

_SILENT_AFTER = 4  # intervals without a report
_SLOWEST = 5
_MOST_WEIGHT = 4096  # of one replica's ranks, in the median
_IDLE_SECONDS = 4  # less is not worth saying
_STATES = ("running", "ended", "streaming", "silent")  # where replicas disagree, the first is right


class Heard(NamedTuple):
    """A run, as all of a server's processes have heard of it."""

    about: About
    ranks: dict[int, Rank]
    plan: bytes

    @classmethod
    def of(cls, described: Iterable[Sequence[Any]]) -> dict[str, "Heard"]:
        """A run that has resumed at another world size has none of its earlier ranks."""
        posts: dict[str, list[Sequence[Any]]] = {}
        for post in described:
            if post[2]:
                posts.setdefault(post[0], []).append(post[1:])
        return {name: cls._joined(own) for name, own in posts.items()}

    @classmethod
    def _joined(cls, posts: list[Sequence[Any]]) -> "Heard":
        reports = sorted(
            (Rank._make(rank), About._make(about)) for about, ranks, _, _ in posts for rank in ranks
        )
        _, latest = reports[-1]
        ranks = {
            rank.rank: rank for rank, about in reports if about.world_size == latest.world_size
        }
        _, plan = max((plan_time, plan) for _, _, plan_time, plan in posts)
        return cls(latest, ranks, plan)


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
        whole = pb.Run()
        whole.CopyFrom(run)
        whole.ranks = min(sum(part.ranks for part in alike), run.world_size)
        whole.step = statistics.median_high(
            part.step for part in alike for _ in range(min(part.ranks, _MOST_WEIGHT))
        )
        whole.usual_lag = max(part.usual_lag for part in alike)
        if run.state == "running":
            own = (part for part in parts if part.world_size == run.world_size)
            by_age = sorted(own, key=lambda part: -part.age_seconds)
            _set_slowest(whole, {r.rank: r for part in by_age for r in part.slowest}.values())
        runs.append(whole)
    return runs


def _summary(name: str, heard: Heard, now: float) -> pb.Run:
    ranks = list(heard.ranks.values())
    going = [rank for rank in ranks if not rank.ended]
    live = [rank for rank in going if not _silence(rank, now)]
    counted = live or ranks
    usual = sorted(counted, key=lambda rank: rank.step)[len(counted) // 2]
    run = pb.Run(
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
        idle_seconds=usual.idle,
        usual_lag=min(math.ceil(1.5 * usual.interval * usual.steps_per_second) + 1, 2**60),
    )
    if run.state != "ended":
        _set_slowest(run, (_slow(rank, now) for rank in going))
    return run


def _set_slowest(run: pb.Run, ranks: Iterable[pb.SlowRank]) -> None:
    candidates = list(ranks)
    for rank in candidates:
        behind = run.step - rank.step
        rank.steps_behind = behind if behind > run.usual_lag else 0
    run.ClearField("slowest")
    run.slowest.extend(sorted(candidates, key=_slowness, reverse=True)[:_SLOWEST])


def _slowness(rank: pb.SlowRank) -> tuple[bool, int, float]:
    return bool(rank.silent_seconds), rank.steps_behind, rank.waiting


def _silence(rank: Rank, now: float) -> float:
    seconds = now - rank.time
    return seconds if seconds > _SILENT_AFTER * rank.interval else 0


def _slow(rank: Rank, now: float) -> pb.SlowRank:
    return pb.SlowRank(
        rank=rank.rank,
        step=rank.step,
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


def state_in_words(run: pb.Run) -> str:
    """A loop may stall, and a held-out loader rests between evaluations."""
    if run.state == "running" and run.idle_seconds >= _IDLE_SECONDS:
        return f"at this step for {run.idle_seconds:,.0f} s"
    return run.state
