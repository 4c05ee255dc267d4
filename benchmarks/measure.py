"""Runs contenders in turn, so that a noisy machine affects them alike."""

import contextlib
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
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
    against: str  # a commit to compare with


medians: dict[str, dict[str, float]] = {}  # of each table so far


@contextlib.contextmanager
def serving(
    root: Path, *flags: str, env: dict[str, str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    """A data server in its own process, with its `address`."""
    command = [*TOKENREEL, "serve", root, "--listen", "127.0.0.1:0", *flags]
    with subprocess.Popen(
        command, **QUIET | {"stdout": subprocess.PIPE}, text=True, env=env
    ) as server:
        try:
            server.address = server.stdout.readline().split()[-1]
            yield server
        finally:
            server.terminate()


def status(process: int | str, field: str) -> float:
    """One of the sizes in /proc/PID/status, in MB."""
    text = Path(f"/proc/{process}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", text)[1]) * 1024 / 1e6


def cpu_seconds(process: int) -> float:
    user, system = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def compare(
    title: str,
    unit: str,
    contenders: dict[str, Callable[[], float]],
    rounds: int,
    peers: Sequence[str] = (),
) -> None:
    """Measure them in turn, after a round to warm up, and `show` the results."""
    results = [{name: run() for name, run in contenders.items()} for _ in range(rounds + 1)]
    show(title, unit, results[1:], peers)


def show(title: str, unit: str, results: list[dict[str, float]], peers: Sequence[str] = ()) -> None:
    """Print medians and ranges: of each contender, of its ratio to the first within a round, and
    of its ratio to that round's best of `peers`.
    """
    contenders = list(results[0])
    first = contenders[0]
    print(f"\n{title}, {len(results)} rounds")
    print(f"{'':32}{unit:24}{'to the first':24}{'to the best peer' * bool(peers)}".rstrip())
    medians[title] = {name: statistics.median(r[name] for r in results) for name in contenders}
    for name in contenders:
        cells = [
            _spread([row[name] for row in results], ".0f" if medians[title][name] >= 50 else ".1f")
        ]
        if name != first:
            cells.append(_spread([row[name] / row[first] for row in results], ".2f"))
            if peers and name not in peers:
                cells.append(
                    _spread([row[name] / max(map(row.get, peers)) for row in results], ".2f")
                )
        print(f"{name:32}" + "".join(f"{cell:24}" for cell in cells).rstrip(), flush=True)


def _spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"
