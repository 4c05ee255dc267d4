"""Many shards of real size, which are hard links to one. It reads /proc."""

import functools
import itertools
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import tokenreel
from benchmarks.measure import Bench, compare, serving, show, status
from benchmarks.reading import ONE_RANK, ONE_ROW
from tests.linked import link_indexes, linked_dataset, write_shard

SOURCES = 100
RUN = {"seq_len": ONE_ROW["seq_len"], "global_batch_size": ONE_RANK["world_size"]}
_TOKENS = 100_000_000  # in a shard
_DOCUMENTS = 100_000
_SIZES = (100, 150_000)
_CASES = {
    "a plain row": {},
    "document_mask": {"document_mask": True},
    "bestfit": {"layout": "bestfit"},
}
_STEPS = 20_000
_MANY_STEPS = 114_000

_seeds = itertools.count()


def bench_shards(bench: Bench) -> None:
    datasets = {f"{size:,} shards": linked(bench.scratch, size) for size in _SIZES}
    for name, dataset in datasets.items():
        first = stepped(dataset, 1)
        seconds, memory = first["open_seconds"], first["open_mb"]
        print(f"\nThe first opening of {name}: {seconds:.1f} s, {memory:.0f} MB")
        size = link_indexes(dataset, tokenreel.Settings(**RUN, layout="bestfit"))
    print(f"A shard's bestfit index takes {size / 1e3:.0f} kB")

    for title, case in _CASES.items():
        rounds = [
            {name: stepped(dataset, _STEPS, **case) for name, dataset in datasets.items()}
            for _ in range(bench.rounds + 1)
        ][1:]
        cpu = [{name: figures["cpu_us"] for name, figures in one.items()} for one in rounds]
        show(f"CPU for {title}, over a process's first {_STEPS:,} steps", "µs", cpu)
        for name in datasets:
            most = {key: max(one[name][key] for one in rounds) for key in rounds[0][name]}
            print(
                f"{name}, at most: opening {most['open_seconds']:.2f} s and "
                f"{most['open_mb']:.0f} MB; a pause of {most['pause_ms']:.0f} ms"
            )
    for name, dataset in datasets.items():
        tables = stepped(dataset, _MANY_STEPS)["page_tables_mb"]
        print(f"Page tables after {_MANY_STEPS:,} rows of {name}: {tables:.1f} MB")
    _served(datasets, bench.rounds)


def _served(datasets: dict[str, Path], rounds: int) -> None:
    def first_batch(dataset: Path, step: int) -> float:
        times = []
        for seed in itertools.islice(_seeds, 9):
            start = functools.partial(tokenreel.Loader, dataset.name, server=server.address)
            with start(**RUN, **ONE_RANK, seed=seed, device="numpy") as earlier:
                earlier.seek(step=step)
                state = earlier.state_dict()
            started = time.perf_counter()
            with start(state=state, **ONE_RANK, device="numpy") as loader:
                next(loader.forever())
                times.append(time.perf_counter() - started)
        return statistics.median(times) * 1000

    with serving(next(iter(datasets.values())).parent) as server:
        for step in (0, 10**8):
            cases = {name: functools.partial(first_batch, d, step) for name, d in datasets.items()}
            compare(f"A new run's first batch, at step {step:,}", "ms", cases, rounds)
        print(f"The server's heap is then {status(server.pid, 'RssAnon'):.0f} MB")


@functools.cache
def linked(scratch: Path, shards: int) -> Path:
    out = scratch / "linked" / f"shards{shards}"
    return linked_dataset(out, _shard(scratch), SOURCES, shards // SOURCES)


@functools.cache
def _shard(scratch: Path) -> object:
    return write_shard(scratch / "shard", _TOKENS, _DOCUMENTS)


def stepped(dataset: Path, steps: int, **settings: object) -> dict[str, float]:
    """What benchmarks/stepper.py prints."""
    options = {"dataset": str(dataset), "steps": steps, "seed": next(_seeds)}
    arguments = json.dumps(options | RUN | ONE_RANK | settings)
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "benchmarks.stepper", arguments])
    )
