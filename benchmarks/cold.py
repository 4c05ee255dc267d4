"""A full shuffle of data that is on disk and not in memory, and what failing over costs."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import tokenreel
from benchmarks.measure import compare, serving
from benchmarks.reading import SEQ_LEN, by_hand, from_loader, write_flat

_GIGABYTES = 4
_SHARE = 0.05  # of the data is read in each round, so that nearly every row is still cold


def bench_cold(corpus: Path, scratch: Path, rounds: int) -> None:
    """The corpus is linked several times over, as bytes, to make a few gigabytes of shards."""
    files, dataset = sorted(corpus.resolve().glob("*.jsonl")), scratch / "cold" / "large"
    copies = -(-_GIGABYTES * 10**9 // (2 * sum(file.stat().st_size for file in files)))
    sources = {f"copy{number}": {"inputs": files} for number in range(copies)}
    recipe = {"tokenizer": "bytes", "sources": sources, "unit_bytes": 2**26}
    info = tokenreel.build(recipe=recipe, out=dataset, progress=False).info
    flat, tokens = write_flat(dataset), int(info.tokens * _SHARE)

    def remote() -> float:
        with serving(dataset.parent) as server:  # a new process, so that nothing stays mapped
            _evict(dataset.parent)
            return from_loader(dataset.name, server.address, 32, tokens)

    def loop() -> float:
        _evict(dataset.parent)
        return by_hand(flat, info.dtype, 32, tokens)

    title = (
        f"Reading {_SHARE:.0%} of {info.tokens * 2 / 1e9:.1f} GB, 32 x {SEQ_LEN}, shuffled, cold"
    )
    compare(title, "Mtok/s", {"memmap loop": loop, "tokenreel, remote": remote}, rounds)


def bench_failover(dataset: Path) -> None:
    print("\nThe longest wait for a batch when one of two replicas is lost, reading flat out")
    for fault in (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP):
        with serving(dataset.parent) as first, serving(dataset.parent) as second:
            open_loader = partial(tokenreel.Loader, seq_len=SEQ_LEN, global_batch_size=32)
            with open_loader(dataset.name, server=[first.address, second.address]) as loader:
                waits, asked = [], time.perf_counter()
                for batch in loader.forever():
                    waits.append(time.perf_counter() - asked)
                    if batch.step == 100:
                        first.send_signal(fault)
                    if batch.step == 5000:
                        break
                    asked = time.perf_counter()
        print(f"{fault.name:28}{max(waits[100:]):8.2f} s")


def _evict(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
