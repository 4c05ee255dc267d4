"""Runs contenders in turn, so that a noisy machine affects them alike."""

import contextlib
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def serving(root: Path) -> Iterator[subprocess.Popen[str]]:
    """A data server in its own process, with its `address`."""
    command = [sys.executable, "-m", "tokenreel", "serve", root, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            server.address = server.stdout.readline().split()[-1]
            yield server
        finally:
            server.kill()


def compare(title: str, unit: str, contenders: dict[str, Callable[[], float]], rounds: int) -> None:
    """Print each contender's median rate, and its ratio to the first within each round."""
    results = [[run() for run in contenders.values()] for _ in range(rounds + 1)][1:]
    print(f"\n{title}\n{'':28}{unit:>8}   ratio (range over {rounds} rounds)")
    for column, name in enumerate(contenders):
        rate = statistics.median(row[column] for row in results)
        ratios = [row[column] / row[0] for row in results]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"{name:28}{rate:8.0f}   {spread if column else ''}", flush=True)
