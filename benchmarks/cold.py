"""A full shuffle of data that is on disk and not in memory. It needs Linux."""

import itertools
import mmap
import os
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tokenreel
from benchmarks import readers
from benchmarks.measure import Bench, compare, serving
from benchmarks.reading import SEQ_LEN, write_flat

_GIGABYTES = 4
# Of the data is read in a round. By 5%, the kernel's read-ahead has cached much of it for the
# loop, which data larger than memory would not allow.
_SHARES = {"Reading cold data": 0.01, "Reading 5% of cold data": 0.05}
_THREADS = 32


def bench_cold(bench: Bench) -> None:
    """The corpus is read several times over, as bytes, to make a few gigabytes of shards."""
    dataset = bench.scratch / "cold" / "large"
    copies = -(-_GIGABYTES * 10**9 // (2 * sum(file.stat().st_size for file in bench.corpus)))
    sources = {f"copy{number}": {"inputs": bench.corpus} for number in range(copies)}
    recipe = {"tokenizer": "bytes", "sources": sources, "unit_bytes": 2**26}
    info = tokenreel.build(recipe=recipe, out=dataset, progress=False).info
    flat = write_flat(dataset)
    for title, share in _SHARES.items():
        _compare(title, dataset, flat, int(info.tokens * share) // SEQ_LEN, min(bench.rounds, 3))
        print(f"{share:.0%} of {info.tokens * 2 / 1e9:.1f} GB, 32 x {SEQ_LEN}, fully shuffled")


def _compare(title: str, dataset: Path, flat: Path, rows: int, rounds: int) -> None:
    shape = 32, SEQ_LEN

    def rate(items: Iterator[object], count: int) -> float:
        _evict(dataset.parent)
        started = time.perf_counter()
        for _ in itertools.islice(items, count):
            pass
        return rows * SEQ_LEN / (time.perf_counter() - started) / 1e6

    def remote() -> float:
        with serving(dataset.parent) as server:  # a new process, so that nothing stays mapped
            batches = readers.tokenreel(
                dataset.name, *shape, server=server.address, seed=next(seeds)
            )
            measured = rate(batches, rows // 32)
            io = Path(f"/proc/{server.pid}/io").read_text()
        if int(re.search(r"read_bytes: (\d+)", io)[1]) < rows * SEQ_LEN * 2 * 0.9:
            sys.exit("The data was not cold: the server read too little from the disk.")
        return measured

    seeds = itertools.count(rows)  # other rows each time: a virtual disk's host has a cache too
    contenders = {
        "memmap loop": lambda: rate(readers.memmap_loop(flat, *shape, next(seeds)), rows // 32),
        "tokenreel, remote": remote,
        f"direct reads, {_THREADS} threads": lambda: rate(
            _direct(flat, rows, next(seeds)), _THREADS
        ),
    }
    compare(title, "Mtok/s", contenders, rounds)


def _direct(flat: Path, rows: int, seed: int) -> Iterator[None]:
    """Row-sized random reads that bypass the page cache, and make no batch."""
    size = 2 * SEQ_LEN
    offsets = np.random.default_rng(seed).integers(flat.stat().st_size // size, size=rows) * size

    def read(some: np.ndarray) -> None:
        descriptor, aligned = os.open(flat, os.O_RDONLY | os.O_DIRECT), [mmap.mmap(-1, size)]
        for offset in some.tolist():
            os.preadv(descriptor, aligned, offset)
        os.close(descriptor)

    with ThreadPoolExecutor(_THREADS) as threads:
        yield from threads.map(read, np.array_split(offsets, _THREADS))


def _evict(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
