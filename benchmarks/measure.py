"""Runs contenders in turn, so that a noisy machine affects them alike."""

import statistics
from collections.abc import Callable


def compare(title: str, unit: str, contenders: dict[str, Callable[[], float]], rounds: int) -> None:
    """Print each contender's median rate, and its ratio to the first within each round."""
    results = [[run() for run in contenders.values()] for _ in range(rounds + 1)][1:]
    print(f"\n{title}\n{'':28}{unit:>8}   ratio (range over {rounds} rounds)")
    for column, name in enumerate(contenders):
        rate = statistics.median(row[column] for row in results)
        ratios = [row[column] / row[0] for row in results]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"{name:28}{rate:8.0f}   {spread if column else ''}", flush=True)
