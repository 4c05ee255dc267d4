"""What a rank holds, and thousands of ranks on one server. It reads /proc.

Two cores cannot run 4,096 loaders. So here each rank is a task with a connection of its own, which
makes the calls that a resumed loader makes, asks for steps by the loader's own rule, and reports
its progress.
"""

import asyncio
import contextlib
import gc
import random
import time
import tracemalloc
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import grpc

import tokenreel
from benchmarks.measure import Bench, cpu_seconds, serving, status
from benchmarks.reading import ONE_RANK
from benchmarks.shards import RUN, SOURCES, linked
from tests.support import children
from tokenreel.stream.plan.state import read_state
from tokenreel.trainer.appetite import Appetite
from tokenreel.trainer.backends.client import SentPlan
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import DataServiceStub
from tokenreel.wire.batches import SEND_PLAN, decode_block
from tokenreel.wire.channel import CLIENT_OPTIONS, connect
from tokenreel.wire.serving import allow_many_files

_RANKS = 4096
_SHARDS = 150_000
_PHASES = 100
_QUARANTINED = 10_000
_STEPS = 30
_STEP_SECONDS = 3
_REPORT_SECONDS = 8
_SERVICE = "/tokenreel.v1.DataService"


def bench_holding(bench: Bench) -> None:
    dataset = linked(bench.scratch, SOURCES)
    with serving(dataset.parent) as server, contextlib.closing(connect(server.address)) as channel:
        options = RUN | ONE_RANK | {"server": server.address, "device": "numpy"}
        with tokenreel.Loader(dataset.name, **options) as loader:
            tracemalloc.start()
            ahead = []
            for _ in zip(range(_STEPS), loader.forever(), strict=False):
                time.sleep(1)
                [stream] = DataServiceStub(channel).ListStreams(pb.ListStreamsRequest()).streams
                ahead.append(stream.step - loader.step)
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
    print(
        f"\nAt one step a second, a rank was sent {ahead[0]} steps ahead after its first, and at "
        f"most {max(ahead)}. Its peak allocation, with widened batches, was {peak:.2f} MiB."
    )


def _large_plan(dataset: Path) -> SentPlan:
    rng = random.Random(0)
    names = [f"s{number}" for number in range(SOURCES)]
    schedule = [
        {"step": 1000 * phase, "weights": {name: rng.uniform(1, 10) for name in names}}
        for phase in range(1, _PHASES)
    ]
    settings = RUN | {"global_batch_size": _RANKS, "schedule": schedule}
    with tokenreel.Loader(dataset, **settings, rank=0, world_size=_RANKS) as loader:
        bad = [(rng.choice(names), rng.randrange(10**8)) for _ in range(_QUARANTINED)]
        loader.amend(quarantine=bad)
        return SentPlan(read_state(loader.state_dict())[0])


def bench_ranks(bench: Bench) -> None:
    dataset = linked(bench.scratch, _SHARDS)
    sent = _large_plan(dataset)
    allow_many_files()
    gc.set_threshold(10**6)  # thousands of ranks do not usually share a collector
    with serving(dataset.parent, "--workers=2") as server:
        processes = server.pid, *children(server)

        def cpu() -> float:
            return sum(map(cpu_seconds, processes))

        seen = asyncio.run(_run(server.address, dataset.name, sent, cpu))
        peak = sum(status(process, "VmHWM") for process in processes)
    print(
        f"\n{_RANKS:,} streams of a plan of {sent.message.ByteSize() / 1e3:.0f} kB, over "
        f"{_SHARDS:,} shards, on a new server with two workers\n"
        f"first batches came after {min(seen.firsts):.1f} to {max(seen.firsts):.1f} s\n"
        f"of the next {_STEPS} steps, {_STEP_SECONDS} s apart, ranks waited for {seen.waits}\n"
        f"between steps, with reports coming, the server used {seen.resting_cores:.2f} cores\n"
        f"the summary of {seen.run.ranks:,} ranks took {seen.summary_seconds * 1e3:.0f} ms and "
        f"{seen.run.ByteSize():,} bytes\n"
        f"the peaks of the server's processes add up to {peak:,.0f} MB"
    )


class _Seen(NamedTuple):
    firsts: list[float]  # seconds until each rank's first batch
    waits: int  # how often a later one was not there
    resting_cores: float  # the server's, while ranks only report
    summary_seconds: float
    run: pb.Run


async def _run(address: str, dataset: str, sent: SentPlan, cpu: Callable[[], float]) -> _Seen:
    started = time.perf_counter()
    ranks = [_Rank(number, address, dataset, sent) for number in range(_RANKS)]
    async with asyncio.TaskGroup() as tasks:
        fetching = [tasks.create_task(rank.fetch()) for rank in ranks]
        await asyncio.gather(*(rank.take() for rank in ranks))
        waits = 0
        for _ in range(_STEPS):  # in lockstep, as a run's ranks are
            await asyncio.sleep(_STEP_SECONDS)
            waits += sum(not rank.steps for rank in ranks)
            for rank in ranks:
                await rank.take()
        resting_cores = await _resting_cores(cpu)
        summary_seconds, run = await _summary(address)
        for task in fetching:
            task.cancel()
    firsts = [rank.first_at - started for rank in ranks]
    return _Seen(firsts, waits, resting_cores, summary_seconds, run)


async def _resting_cores(cpu: Callable[[], float]) -> float:
    await asyncio.sleep(_REPORT_SECONDS)  # the last steps are sent
    before = cpu()
    await asyncio.sleep(2 * _REPORT_SECONDS)
    return (cpu() - before) / (2 * _REPORT_SECONDS)


async def _summary(address: str) -> tuple[float, pb.Run]:
    async with grpc.aio.insecure_channel(address, CLIENT_OPTIONS) as channel:
        await channel.channel_ready()
        started = time.perf_counter()
        [run] = (await DataServiceStub(channel).ListRuns(pb.ListRunsRequest())).runs
        return time.perf_counter() - started, run


class _Rank:
    def __init__(self, number: int, address: str, dataset: str, sent: SentPlan) -> None:
        self.steps: deque[int] = deque()
        self.first_at = 0.0
        self._taken = 0
        self._about = {"run": "large", "dataset": dataset, "rank": number, "world_size": _RANKS}
        self._dataset = dataset
        self._plan = sent.for_stream()
        self._whole_plan = sent.whole
        self._channel = grpc.aio.insecure_channel(address, CLIENT_OPTIONS)
        self._appetite = Appetite(number, prefetch_steps=None)
        self._changed = asyncio.Condition()

    async def take(self) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: self.steps)
            self.first_at = self.first_at or time.perf_counter()
            self.steps.popleft()
            self._taken += 1
            self._appetite.took(1)
            self._changed.notify_all()

    async def fetch(self) -> None:
        async with self._channel, asyncio.TaskGroup() as tasks:
            await self._open()
            tasks.create_task(self._report())
            await self._pull()

    async def _pull(self) -> None:
        call = self._channel.stream_stream(f"{_SERVICE}/PullBatches")()
        request = pb.PullBatchesRequest(stream=self._about, plan_sha256=self._plan.sha256)
        while True:
            await call.write(request.SerializeToString())
            if (reply := await call.read()) == SEND_PLAN:
                request = pb.PullBatchesRequest(plan=self._plan.data)
                continue
            await self._keep(reply)
            request = pb.PullBatchesRequest(steps=self._appetite.portion().steps)

    async def _report(self) -> None:
        stub = DataServiceStub(self._channel)
        while True:
            report = pb.ReportProgressRequest(
                **self._about,
                split="train",
                step=self._taken,
                steps_per_second=1 / _STEP_SECONDS,
                interval_seconds=_REPORT_SECONDS,
                plan_sha256=self._whole_plan.sha256,
            )
            if (await stub.ReportProgress(report)).send_plan:
                report.plan = self._whole_plan.data
                await stub.ReportProgress(report)
            await asyncio.sleep(_REPORT_SECONDS)

    async def _open(self) -> None:
        stub = DataServiceStub(self._channel)
        named = pb.ResolvePlanRequest(dataset=self._dataset, plan_sha256=self._plan.sha256)
        if (await stub.ResolvePlan(named, wait_for_ready=True)).send_plan:
            plan = pb.Plan.FromString(self._plan.data)
            await stub.ResolvePlan(pb.ResolvePlanRequest(dataset=self._dataset, plan=plan))
        await stub.DescribeDataset(pb.DescribeDatasetRequest(dataset=self._dataset))

    async def _keep(self, reply: bytes) -> None:
        block = decode_block(reply)
        count = len(block.steps.rows)
        async with self._changed:
            self.steps += range(block.steps.first, block.steps.first + count)
            self._appetite.saw(count, block.nbytes)
            self._changed.notify_all()
            await self._changed.wait_for(lambda: self._appetite.has_room(len(self.steps)))
