"""Runs contenders in turn, so that a noisy machine affects them alike."""

import contextlib
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

TOKENREEL = [sys.executable, "-m", "tokenreel"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Bench(NamedTuple):
    corpus: list[Path]  # JSON Lines
    tokenizer: Path
    scratch: Path
    dataset: Path  # the corpus, built
    rounds: int
    peers: bool


medians: dict[str, dict[str, float]] = {}  # of each table so far


@contextlib.contextmanager
def serving(root: Path) -> Iterator[subprocess.Popen[str]]:
    """A data server in its own process, with its `address`."""
    command = [*TOKENREEL, "serve", root, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, **QUIET | {"stdout": subprocess.PIPE}, text=True) as server:
        try:
            server.address = server.stdout.readline().split()[-1]
            yield server
        finally:
            server.kill()


def compare(title: str, unit: str, contenders: dict[str, Callable[[], float]], rounds: int) -> None:
    """Print each contender's median, and its ratio to the first within each round."""
    results = [[run() for run in contenders.values()] for _ in range(rounds + 1)][1:]
    print(f"\n{title}\n{'':36}{unit:>8}   ratio (range over {rounds} rounds)")
    medians[title] = {}
    for column, name in enumerate(contenders):
        value = medians[title][name] = statistics.median(row[column] for row in results)
        ratios = [row[column] / row[0] for row in results]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        print(
            f"{name:36}{value:8.{0 if value >= 100 else 1}f}   {spread * bool(column)}", flush=True
        )
