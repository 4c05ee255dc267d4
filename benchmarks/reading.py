"""Reading shuffled batches, against the loop that people write by hand over np.memmap."""

import itertools
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tokenreel
from benchmarks.measure import compare, serving

SEQ_LEN = 2048
_TOKENS = 300_000_000  # read in each round


def bench_reading(dataset: Path, rounds: int) -> None:
    flat, dtype = write_flat(dataset), tokenreel.open_dataset(dataset).info.dtype
    with serving(dataset.parent) as server:
        for rows in (32, 8):
            contenders = {
                "memmap loop": partial(by_hand, flat, dtype, rows, _TOKENS),
                "tokenreel, embedded": partial(from_loader, dataset, None, rows, _TOKENS),
                "tokenreel, remote": partial(
                    from_loader, dataset.name, server.address, rows, _TOKENS
                ),
            }
            title = f"Reading {rows} x {SEQ_LEN} int64 input_ids and labels, shuffled, warm"
            compare(title, "Mtok/s", contenders, rounds)


def write_flat(dataset: Path) -> Path:
    """The same tokens in one file, for the loop."""
    flat, opened = dataset.with_suffix(".bin"), tokenreel.open_dataset(dataset)
    with flat.open("wb") as file:
        for source in opened.info.sources:
            file.writelines(opened.documents(source))
    return flat


def by_hand(path: Path, dtype: str, rows: int, count: int) -> float:
    tokens = np.memmap(path, dtype, "r")
    order = np.random.default_rng(0).permutation(len(tokens) // SEQ_LEN)

    def batches() -> Iterator[Mapping[str, Any]]:
        for first in itertools.cycle(range(0, len(order) - rows + 1, rows)):
            starts = order[first : first + rows] * SEQ_LEN
            ids = np.stack([tokens[start : start + SEQ_LEN] for start in starts]).astype(np.int64)
            yield {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(ids.copy())}

    return _rate(batches(), rows, count)


def from_loader(dataset: Path | str, server: str | None, rows: int, count: int) -> float:
    with tokenreel.Loader(
        dataset, server=server, seq_len=SEQ_LEN, global_batch_size=rows, epoch_end="drop"
    ) as loader:
        return _rate(loader.forever(), rows, count)


def _rate(batches: Iterator[Mapping[str, Any]], rows: int, tokens: int) -> float:
    count, started = tokens // (rows * SEQ_LEN), time.perf_counter()
    for batch in itertools.islice(batches, count):
        assert batch["input_ids"][-1, -1].item() == batch["labels"][-1, -1].item()
    return count * rows * SEQ_LEN / (time.perf_counter() - started) / 1e6
