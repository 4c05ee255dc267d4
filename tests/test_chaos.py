"""Seeded faults against real processes. `make chaos` runs the long forms, and prints figures."""

import asyncio
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.namespaces import FAR, linked_namespaces
from tests.support import PROJECT, SMALL, Process, Service, marks, wait_until
from tokenreel import Loader
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import DataServiceStub
from tokenreel.wire.channel import CLIENT_OPTIONS

QUIET = {"stderr": subprocess.DEVNULL}


def long_form(*values):
    return pytest.param(*values, marks=[pytest.mark.chaos, pytest.mark.timeout(1800)])


class Trainer(Process):
    def __init__(self, folder, servers, rank=0, world_size=1, inside=(), **options):
        self._path, self._share = folder / f"rank{rank}", {"rank": rank, "world_size": world_size}
        command = (
            *inside,
            sys.executable,
            "-m",
            "tests.chaos_trainer",
            ",".join(servers),
            rank,
            world_size,
        )
        with self._path.open("w") as out:
            super().__init__(
                *command, cwd=PROJECT, stdin=subprocess.PIPE, stdout=out, **QUIET, **options
            )

    @property
    def steps(self):
        assert self.poll() is None
        return self._path.read_bytes().count(b"\n")

    def advance(self, steps):
        goal = self.steps + steps
        wait_until(lambda: self.steps >= goal, 120)

    def check(self, mix):
        """Its whole stream equals the embedded one. Gives its length, and its longest wait."""
        self.stdin.close()
        assert self.wait() == 0
        seen = list(map(json.loads, self._path.read_text().splitlines()))
        with Loader(mix, **SMALL, **self._share) as embedded:
            assert [tuple(line[:3]) for line in seen] == marks(embedded.forever(), len(seen))
        return len(seen), max(line[3] for line in seen[1:])


@pytest.mark.parametrize("faults", [8, long_form(100)])
def test_eight_trainers_and_two_replicas_through_kills_freezes_and_restarts(
    root, mix, tmp_path, faults
):
    rng = random.Random(int(os.environ.get("SEED", 0)))
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Service("serve", root, **QUIET)) for _ in range(2)]
        addresses = [server.address for server in servers]
        trainers = [stack.enter_context(Trainer(tmp_path, addresses, rank, 8)) for rank in range(8)]
        for trainer in trainers:
            trainer.advance(1)
        for _ in range(faults):
            victims = rng.choice([[0], [1], [0], [1], [0, 1]])
            fault = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
            for victim in victims:
                servers[victim].send_signal(fault)
            # The longest freeze outlasts the clients' patience, so that they leave.
            time.sleep(
                rng.choice(
                    [0.1, 0.5, 9 if faults > 50 else 1] if fault == signal.SIGSTOP else [0, 0.3]
                )
            )
            for victim in victims:
                if fault == signal.SIGSTOP:
                    servers[victim].send_signal(signal.SIGCONT)
                else:
                    servers[victim].wait()
                    servers[victim] = stack.enter_context(
                        Service("serve", root, listen=addresses[victim], **QUIET)
                    )
            rng.choice(trainers).advance(20)
        for trainer in trainers:
            trainer.advance(40)  # past all that was read ahead
        print(
            f"\n{faults} faults; steps and longest wait of each rank:",
            [t.check(mix) for t in trainers],
        )


def test_a_partition_between_network_namespaces(root, mix, tmp_path):
    options = {"env": os.environ | {"TOKENREEL_TOKEN": "token"}}
    with (
        linked_namespaces() as (near, far),
        Service("serve", root, listen=f"{FAR}:50051", inside=far, **options) as distant,
        Service("serve", root, listen="127.0.0.1:50051", inside=near, **options) as local,
        Trainer(tmp_path, [distant.address, local.address], inside=near, **options) as trainer,
    ):
        trainer.advance(5)
        subprocess.run(
            [*far, "ip", "address", "flush", "dev", "wire"], check=True
        )  # packets vanish
        trainer.advance(60)
        subprocess.run([*far, "ip", "address", "add", f"{FAR}/24", "dev", "wire"], check=True)
        local.kill()
        trainer.advance(60)
        print("\npartition; steps and longest wait:", trainer.check(mix))


def heap_mib(process):
    """Private memory. Mapped shards are the page cache's."""
    return (
        int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
        >> 10
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("rounds", [4, long_form(40)])
def test_256_streams_share_one_server_in_bounded_memory(root, rounds):
    """A round ends when every stream has had four more messages, so none can be starved."""
    received, heaps, health_seconds = [0] * 256, [], []
    options = [option for option in CLIENT_OPTIONS if "time" not in option[0]]  # no reconnecting

    async def read(address, plan, rank):
        async with grpc.aio.insecure_channel(address, options) as channel:
            request = pb.StreamBatchesRequest(dataset="mix", plan=plan, rank=rank, world_size=256)
            request.message_bytes = 2**22
            async for _ in DataServiceStub(channel).StreamBatches(request, wait_for_ready=True):
                received[rank] += 1

    def watch(server, channel):
        while len(heaps) < rounds:
            asked = time.monotonic()
            check = health_pb2_grpc.HealthStub(channel).Check
            assert check(health_pb2.HealthCheckRequest(), timeout=60).status == 1
            health_seconds.append(time.monotonic() - asked)
            if min(received) >= 8 + 4 * len(heaps):
                heaps.append(heap_mib(server))
            time.sleep(0.05)

    async def together(server, channel, plan):
        tasks = [asyncio.create_task(read(server.address, plan, rank)) for rank in range(256)]
        tasks.append(asyncio.create_task(asyncio.to_thread(watch, server, channel)))
        [done], running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in running:
            task.cancel()
        done.result()

    settings = pb.Settings(seq_len=128, global_batch_size=256 * 128, epoch_end="carry")
    with (
        Service("serve", root, **QUIET) as server,
        grpc.insecure_channel(server.address, options) as channel,
    ):
        reply = DataServiceStub(channel).ResolvePlan(
            pb.ResolvePlanRequest(dataset="mix", settings=settings)
        )
        asyncio.run(together(server, channel, reply.plan))
    print(f"\nheap {heaps} MiB; {min(received)} to {max(received)} messages a stream")
    print(f"health: median {median(health_seconds):.2f} s, worst {max(health_seconds):.2f} s")
    assert len(heaps) == rounds
    assert max(heaps) < 1024
    assert heaps[-1] < 1.2 * max(heaps[: rounds // 2])
