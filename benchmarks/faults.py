"""How long a loader waits when a replica is lost, and how soon ranks spread out again."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from functools import partial

import tokenreel
from benchmarks.measure import TOKENREEL, Bench, serving
from benchmarks.reading import SEQ_LEN

_REPLICAS = 4
_RANKS = 16
_open = partial(tokenreel.Loader, seq_len=SEQ_LEN, device="numpy", epoch_end="carry")


def bench_failover(bench: Bench) -> None:
    print("\nThe longest wait for a batch when one of two replicas is lost, reading flat out")
    for fault in (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP):
        _report(fault.name, _signalled(bench, fault))
    _report("SIGSTOP, the other just back", _frozen_after_a_restart(bench))
    _report("a shard that hangs", _hung(bench))
    _rolling_restart(bench)


def _report(fault: str, seconds: float) -> None:
    print(f"{fault:32}{seconds:8.2f} s", flush=True)


def _longest_wait(
    bench: Bench, replicas: list[str], faults: dict[int, Callable[[], object]]
) -> float:
    """`faults` has what to do after which step; -1 is before the first."""
    with _open(bench.dataset.name, server=replicas, global_batch_size=32, max_steps=5000) as loader:
        faults.get(-1, bool)()
        waits, asked = [], time.perf_counter()
        for batch in loader.forever():
            waits.append(time.perf_counter() - asked)
            faults.get(batch.step, bool)()
            asked = time.perf_counter()
    return max(waits[max(*faults, 0) :])


def _signalled(bench: Bench, fault: signal.Signals) -> float:
    with serving(bench.dataset.parent) as first, serving(bench.dataset.parent) as second:
        faults = {100: partial(first.send_signal, fault)}
        seconds = _longest_wait(bench, [first.address, second.address], faults)
        first.kill()
    return seconds


def _frozen_after_a_restart(bench: Bench) -> float:
    root = bench.dataset.parent
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(serving(root)) for _ in range(2))
        stack.callback(second.kill)
        faults = {
            100: first.kill,
            1000: lambda: stack.enter_context(serving(root, "--listen", first.address)),
            1001: partial(second.send_signal, signal.SIGSTOP),
        }
        return _longest_wait(bench, [first.address, second.address], faults)


def _hung(bench: Bench) -> float:
    copy = bench.scratch / "hung" / bench.dataset.name
    shutil.copytree(bench.dataset, copy, copy_function=os.link)

    def hang() -> None:
        shard = min(copy.glob("shards/*/*.tokens"))
        shard.unlink()
        os.mkfifo(shard)

    with serving(copy.parent) as first, serving(bench.dataset.parent) as second:
        return _longest_wait(bench, [first.address, second.address], {-1: hang})


def _rolling_restart(bench: Bench) -> None:
    root = bench.dataset.parent
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serving(root)) for _ in range(_REPLICAS)]
        addresses = [server.address for server in servers]
        run = {"server": addresses, "global_batch_size": 32 * _RANKS, "world_size": _RANKS}
        loaders = [
            stack.enter_context(_open(bench.dataset.name, rank=r, **run)) for r in range(_RANKS)
        ]
        steps = zip(*(loader.forever() for loader in loaders), strict=True)

        def train() -> list[int]:
            """For a second or two. Gives the streams that each replica then has."""
            for _ in range(10):
                next(steps)
                time.sleep(0.1)
            command = *TOKENREEL, "status", "--json", "--server", ",".join(addresses)
            [ranks] = json.loads(subprocess.check_output(command)).values()
            return [sum(rank["server"] == address for rank in ranks) for address in addresses]

        print(f"\n{_RANKS} ranks on {_REPLICAS} replicas: {train()}")
        for server in servers:
            server.terminate()
            server.wait()
            for _ in range(30):
                next(steps)
            stack.enter_context(serving(root, "--listen", server.address))
        ended = time.perf_counter()
        print(f"just after a rolling restart: {(spread := train())}")
        while spread != [_RANKS // _REPLICAS] * _REPLICAS and time.perf_counter() < ended + 120:
            spread = train()
        print(f"{time.perf_counter() - ended:.0f} s after it: {spread}")
