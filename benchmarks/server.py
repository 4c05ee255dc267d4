"""A data server with many trainers. It reads /proc."""

import contextlib
import time
from functools import partial

import tokenreel
from benchmarks.measure import Bench, compare, cpu_seconds, serving
from benchmarks.reading import SEQ_LEN

_ROWS, _TRAINERS, _TOKENS = 32, 64, 2**29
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


def _settled_cpu(process: int) -> float:
    """A process's CPU seconds, once it has gone quiet."""
    before, seconds = -2.0, -1.0
    while seconds != before:
        time.sleep(0.1)
        before, seconds = seconds, cpu_seconds(process)
    return seconds
