"""Reading warm data: against the loop that people write by hand, against peers, and by option."""

import contextlib
import itertools
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import tokenreel
from benchmarks.environments import python_of
from benchmarks.measure import Bench, compare, serving
from tests.compat.installed import environment_of
from tokenreel.store.ranges.local import release_files

SEQ_LEN = 2048
_SECONDS = 1.5


class Reader(subprocess.Popen):
    """Calling it measures a round."""

    def __init__(
        self,
        name: str,
        python: Path | str = sys.executable,
        env: dict[str, str] | None = None,
        **options: object,
    ) -> None:
        script = Path(__file__).with_name("readers.py")
        command = [python, "-P", script, name, json.dumps(options, default=str)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        super().__init__(command, text=True, env=env, **pipes)
        self.cpu: list[float] = []

    def __call__(self, seconds: float = _SECONDS) -> float:
        print(seconds, file=self.stdin, flush=True)
        if not (line := self.stdout.readline()):
            sys.exit(f"This reader failed: {self.args}")
        rate, cpu = json.loads(line)
        self.cpu.append(cpu)
        return rate


def bench_reading(bench: Bench) -> None:
    flat, dataset = write_flat(bench.dataset), bench.dataset
    peers = {name: python_of(name) for name in ("litdata", "grain", "datasets") if bench.peers}
    with serving(dataset.parent) as server:
        for rows in (32, 8):
            remote = {"dataset": dataset.name, "server": server.address}
            readers = {
                "memmap loop": Reader("memmap_loop", flat=flat, rows=rows),
                "tokenreel, embedded": Reader("tokenreel", flat=flat, dataset=dataset, rows=rows),
                "tokenreel, remote": Reader("tokenreel", flat=flat, **remote, rows=rows),
            } | {name: Reader(name, python, flat=flat, rows=rows) for name, python in peers.items()}
            _compare(f"Reading {rows} x {SEQ_LEN}", readers, bench.rounds, list(peers))


def bench_options(bench: Bench) -> None:
    lines = [line for file in bench.corpus for line in file.read_bytes().splitlines() if line]
    sources = {f"s{number}": {"inputs": bench.scratch / f"{number}.jsonl"} for number in range(100)}
    for number, source in enumerate(sources.values()):
        source["inputs"].write_bytes(b"\n".join(lines[number::100]))
    recipe = {"tokenizer": bench.tokenizer, "sources": sources}
    tokenreel.build(recipe=recipe, out=bench.dataset.with_name("hundred"), progress=False)
    cases = {
        "packed": {},
        "document_mask": {"document_mask": True},
        "bestfit": {"layout": "bestfit"},
        "a mix of 100 sources": {"dataset": "hundred"},
    }
    with serving(bench.dataset.parent) as server:
        usual = {"dataset": bench.dataset.name, "server": server.address, "rows": 32}
        readers = {name: Reader("tokenreel", **usual | case) for name, case in cases.items()}
        _compare(f"Reading 32 x {SEQ_LEN} remotely, by option", readers, bench.rounds)


def bench_commits(bench: Bench) -> None:
    """The working copy against another commit, each with its own server."""
    cases = {
        "32 x 2048": {"rows": 32},
        "8 x 2048": {"rows": 8},
        "1 x 2048": {"rows": 1},
        "32 x 2048 with document_mask": {"rows": 32, "document_mask": True},
        "32 x 2048 in bestfit": {"rows": 32, "layout": "bestfit"},
    }
    root = bench.dataset.parent
    other = environment_of(bench.against)
    with serving(root, other) as theirs, serving(root) as ours:
        for (title, case), remote in itertools.product(cases.items(), (False, True)):
            readers = {}
            for name, env, server in ((bench.against[:7], other, theirs), ("now", None, ours)):
                where = {"dataset": bench.dataset.name, "server": server.address}
                where = where if remote else {"dataset": bench.dataset}
                readers[name] = Reader("tokenreel", env=env, **where, **case)
            _compare(f"{title}, {'remote' if remote else 'embedded'}", readers, bench.rounds)


def _compare(
    title: str, readers: dict[str, Reader], rounds: int, peers: Sequence[str] = ()
) -> None:
    with contextlib.ExitStack() as stack:
        for reader in readers.values():
            stack.enter_context(reader)
        compare(title, "Mtok/s", readers, rounds, peers)
    spent = (f"{name} {statistics.median(reader.cpu[1:]):.1f}" for name, reader in readers.items())
    print(f"the trainer's CPU seconds for a billion tokens: {'; '.join(spent)}")


def write_flat(dataset: Path) -> Path:
    """The same tokens in one file, for the other readers."""
    flat, opened = dataset.with_suffix(".bin"), tokenreel.open_dataset(dataset)
    with flat.open("wb") as file:
        for source in opened.info.sources:
            file.writelines(opened.documents(source))
    release_files()  # or the shards could not be evicted from memory
    return flat
