"""A data server with many trainers, a huge dataset, or a lost replica. It reads /proc."""

import contextlib
import os
import re
import signal
import statistics
import time
import tracemalloc
from functools import partial
from pathlib import Path

import tokenreel
from benchmarks.measure import Bench, compare, serving
from benchmarks.reading import SEQ_LEN
from tests.sparse import sparse_dataset

_ROWS, _TRAINERS, _TOKENS = 32, 64, 2**29
_SHARDS, _HUGE_ROWS = 20_000, 5 * 10**9
_open = partial(tokenreel.Loader, seq_len=SEQ_LEN, device="numpy", epoch_end="carry")


def bench_crowd(bench: Bench) -> None:
    def served(server, ranks: int) -> float:
        with contextlib.ExitStack() as stack:
            share = {"global_batch_size": _ROWS * ranks, "world_size": ranks}
            loaders = (
                _open(bench.dataset.name, server=server.address, rank=rank, **share)
                for rank in range(ranks)
            )
            steps = zip(*(stack.enter_context(loader).forever() for loader in loaders), strict=True)
            count, marks = max(_TOKENS // (ranks * _ROWS * SEQ_LEN), 512), []
            for some in (128, count):  # between the marks, what is read ahead stays level
                for _ in range(some):
                    next(steps)
                marks.append(_settled_cpu(server.pid))
        return count * ranks * _ROWS * SEQ_LEN / (marks[1] - marks[0]) / 1e6

    with serving(bench.dataset.parent) as server:
        contenders = {
            f"{n} trainer{'s' * (n > 1)}": partial(served, server, n) for n in (1, _TRAINERS)
        }
        compare("Tokens for each second of the server's CPU", "M", contenders, min(bench.rounds, 3))


def bench_huge(bench: Bench) -> None:
    root = bench.scratch / "sparse"
    sparse_dataset(root / "small", 20, 10**6)
    sparse_dataset(root / "many", _SHARDS, 10**4)
    sparse_dataset(root / "huge", _SHARDS, _HUGE_ROWS * SEQ_LEN // _SHARDS)

    def first_batch(name: str, address: str, step: int) -> float:
        options, times = {"server": address, "global_batch_size": _ROWS, "max_steps": step + 1}, []
        for seed in range(time.time_ns(), time.time_ns() + 10**12)[:9]:  # rows not seen before
            with _open(name, **options, seed=seed) as earlier:
                earlier.seek(step=step)
                state = earlier.state_dict()
            started = time.perf_counter()
            with _open(name, **options, seed=seed) as loader:
                if step:
                    loader.load_state_dict(state)
                next(loader.forever())
                times.append(time.perf_counter() - started)
        return statistics.median(times) * 1000

    with serving(root) as server:
        for title, step in (("The first batch", 0), ("Resuming at step 100,000,000", 10**8)):
            names = {"10,000 rows in 20 shards": "small", "5B rows in 20,000 shards": "huge"}
            cases = {
                key: partial(first_batch, name, server.address, step) for key, name in names.items()
            }
            compare(f"{title}, on a running server", "ms", cases, bench.rounds)
    for name, title in (
        ("small", "20 shards"),
        ("many", "20,000 shards of 5 rows"),
        ("huge", "5B rows"),
    ):
        with serving(root) as server:
            first_batch(name, server.address, 0)
            tracemalloc.start()
            first_batch(name, server.address, 10**8)
            loader = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            heap = _heap(server.pid) / 1e3
            print(f"{title}: the server's heap is {heap:.0f} MB, and the loader's {loader:.1f}")


def bench_failover(bench: Bench) -> None:
    print("\nThe longest wait for a batch when one of two replicas is lost, reading flat out")
    for fault in (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP):
        with serving(bench.dataset.parent) as first, serving(bench.dataset.parent) as second:
            replicas = [first.address, second.address]
            with _open(bench.dataset.name, server=replicas, global_batch_size=_ROWS) as loader:
                waits, asked = [], time.perf_counter()
                for batch in loader.forever():
                    waits.append(time.perf_counter() - asked)
                    if batch.step == 100:
                        first.send_signal(fault)
                    if batch.step == 5000:
                        break
                    asked = time.perf_counter()
        print(f"{fault.name:32}{max(waits[100:]):8.2f} s")


def _settled_cpu(process: int) -> float:
    """A process's CPU seconds, once it has gone quiet."""
    before, ticks = -2, -1
    while ticks != before:
        time.sleep(0.1)
        fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
        before, ticks = ticks, int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


def _heap(process: int) -> int:
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])
