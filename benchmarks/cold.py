"""A full shuffle of data that is on disk and not in memory. It needs Linux."""

import itertools
import mmap
import os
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
_SHARE = 0.05  # of the data is read in each round, so that nearly every row is still cold
_THREADS = 32


def bench_cold(bench: Bench) -> None:
    """The corpus is read several times over, as bytes, to make a few gigabytes of shards."""
    dataset = bench.scratch / "cold" / "large"
    copies = -(-_GIGABYTES * 10**9 // (2 * sum(file.stat().st_size for file in bench.corpus)))
    sources = {f"copy{number}": {"inputs": bench.corpus} for number in range(copies)}
    recipe = {"tokenizer": "bytes", "sources": sources, "unit_bytes": 2**26}
    info = tokenreel.build(recipe=recipe, out=dataset, progress=False).info
    flat, rows = write_flat(dataset), int(info.tokens * _SHARE) // SEQ_LEN

    def rate(items: Iterator[object], count: int) -> float:
        _evict(dataset.parent)
        started = time.perf_counter()
        for _ in itertools.islice(items, count):
            pass
        return rows * SEQ_LEN / (time.perf_counter() - started) / 1e6

    def remote() -> float:
        with serving(dataset.parent) as server:  # a new process, so that nothing stays mapped
            return rate(readers.tokenreel(dataset.name, 32, server=server.address), rows // 32)

    contenders = {
        "memmap loop": lambda: rate(readers.memmap_loop(flat, 32), rows // 32),
        "tokenreel, remote": remote,
        f"direct reads on {_THREADS} threads": lambda: rate(_direct(flat, rows), _THREADS),
    }
    compare("Reading cold data", "Mtok/s", contenders, min(bench.rounds, 3))
    print(f"{_SHARE:.0%} of {info.tokens * 2 / 1e9:.1f} GB, 32 x {SEQ_LEN}, fully shuffled")


def _direct(flat: Path, rows: int) -> Iterator[None]:
    """Row-sized random reads that bypass the page cache, and make no batch."""
    size = 2 * SEQ_LEN
    offsets = np.random.default_rng(0).integers(flat.stat().st_size // size, size=rows) * size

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
