"""Reading shuffled batches, against the loop that people write by hand over np.memmap."""

import itertools
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tokenreel
from benchmarks.measure import compare

_SEQ_LEN = 2048
_TOKENS = 300_000_000  # read in each round


def bench_reading(dataset: Path, rounds: int) -> None:
    flat, opened = dataset.parent / "flat.bin", tokenreel.open_dataset(dataset)
    with flat.open("wb") as file:
        file.writelines(opened.documents())
    command = [
        sys.executable,
        "-m",
        "tokenreel",
        "serve",
        dataset.parent,
        "--listen",
        "127.0.0.1:0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            for rows in (32, 8):
                contenders = {
                    "memmap loop": partial(_by_hand, flat, opened.info.dtype, rows),
                    "tokenreel, embedded": partial(_loader, dataset, None, rows),
                    "tokenreel, remote": partial(_loader, dataset.name, address, rows),
                }
                title = f"Reading {rows} x {_SEQ_LEN} int64 input_ids and labels, shuffled, warm"
                compare(title, "Mtok/s", contenders, rounds)
        finally:
            server.terminate()


def _by_hand(path: Path, dtype: str, rows: int) -> float:
    tokens = np.memmap(path, dtype, "r")
    order = np.random.default_rng(0).permutation(len(tokens) // _SEQ_LEN)

    def batches() -> Iterator[Mapping[str, Any]]:
        for first in itertools.cycle(range(0, len(order) - rows + 1, rows)):
            starts = order[first : first + rows] * _SEQ_LEN
            ids = np.stack([tokens[start : start + _SEQ_LEN] for start in starts]).astype(np.int64)
            yield {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(ids.copy())}

    return _rate(batches(), rows)


def _loader(dataset: Path | str, server: str | None, rows: int) -> float:
    with tokenreel.Loader(
        dataset, server=server, seq_len=_SEQ_LEN, global_batch_size=rows, epoch_end="drop"
    ) as loader:
        return _rate(loader.forever(), rows)


def _rate(batches: Iterator[Mapping[str, Any]], rows: int) -> float:
    count, started = _TOKENS // (rows * _SEQ_LEN), time.perf_counter()
    for batch in itertools.islice(batches, count):
        assert batch["input_ids"][-1, -1].item() == batch["labels"][-1, -1].item()
    return count * rows * _SEQ_LEN / (time.perf_counter() - started) / 1e6
