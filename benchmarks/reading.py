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
from benchmarks.measure import QUIET, TOKENREEL, Bench, compare, serving, show
from tests.compat.installed import environment_of
from tokenreel.store.ranges.local import release_files

SEQ_LEN = 2048
ONE_ROW = {"rows": 1, "seq_len": 8192}
ONE_RANK = {"rank": 7, "world_size": 1024}
_SECONDS = 1.5
_GPT2_EOS = 50256
_OPTIONS = {
    "packed": {},
    "document_mask": {"document_mask": True},
    "bestfit": {"layout": "bestfit"},
}


class Reader(subprocess.Popen):
    """Calling it measures a round."""

    def __init__(
        self,
        name: str,
        python: Path | str = sys.executable,
        env: dict[str, str] | None = None,
        **options: object,
    ) -> None:
        options = {"seq_len": SEQ_LEN} | options
        script = Path(__file__).with_name("readers.py")
        command = [python, "-P", script, name, json.dumps(options, default=str)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        super().__init__(command, text=True, env=env, **pipes)
        self.by_process: list[float] = []
        self.by_thread: list[float] = []

    def __call__(self, seconds: float = _SECONDS) -> float:
        print(seconds, file=self.stdin, flush=True)
        if not (line := self.stdout.readline()):
            sys.exit(f"This reader failed: {self.args}")
        rate, by_process, by_thread = json.loads(line)
        self.by_process.append(by_process)
        self.by_thread.append(by_thread)
        return rate


def bench_row(bench: Bench) -> None:
    """One row of four-byte tokens a step, as a rank of a large run reads."""
    dataset = bench.dataset.with_name("wide")
    flat = write_flat(bench.dataset, "uint32")
    flags = "--format=nanogpt", "--dtype=uint32", f"--eos={_GPT2_EOS}", "--out", dataset
    subprocess.run([*TOKENREEL, "import", flat, *flags], check=True, **QUIET)
    with serving(dataset.parent, "--allow", str(flat.parent)) as server:
        _against_others("Reading 1 x 8192", bench, flat, dataset, server.address, ONE_ROW, ONE_RANK)
        remote = {"dataset": dataset.name, "server": server.address} | ONE_ROW | ONE_RANK
        readers = {name: Reader("tokenreel", **remote | case) for name, case in _OPTIONS.items()}
        _compare("Reading 1 x 8192 remotely, by option", readers, bench.rounds)


def bench_reading(bench: Bench) -> None:
    flat = write_flat(bench.dataset)
    with serving(bench.dataset.parent) as server:
        for rows in (32, 8):
            title = f"Reading {rows} x {SEQ_LEN}"
            _against_others(title, bench, flat, bench.dataset, server.address, {"rows": rows}, {})


def _against_others(
    title: str, bench: Bench, flat: Path, dataset: Path, server: str, shape: dict, rank: dict
) -> None:
    peers = {name: python_of(name) for name in ("litdata", "grain", "datasets") if bench.peers}
    usual = {"flat": flat} | shape
    remote = {"dataset": dataset.name, "server": server}
    readers = {
        "memmap loop": Reader("memmap_loop", **usual),
        "tokenreel, embedded": Reader("tokenreel", dataset=dataset, **usual, **rank),
        "tokenreel, remote": Reader("tokenreel", **remote, **usual, **rank),
    } | {name: Reader(name, python, **usual) for name, python in peers.items()}
    _compare(title, readers, bench.rounds, list(peers))
    rounds = zip(*(reader.by_thread[1:] for reader in readers.values()), strict=True)
    results = [dict(zip(readers, rates, strict=True)) for rates in rounds]
    show(f"{title}, for each second of the training thread's CPU", "Mtok", results)


def bench_options(bench: Bench) -> None:
    lines = [line for file in bench.corpus for line in file.read_bytes().splitlines() if line]
    sources = {f"s{number}": {"inputs": bench.scratch / f"{number}.jsonl"} for number in range(100)}
    for number, source in enumerate(sources.values()):
        source["inputs"].write_bytes(b"\n".join(lines[number::100]))
    recipe = {"tokenizer": bench.tokenizer, "sources": sources}
    tokenreel.build(recipe=recipe, out=bench.dataset.with_name("hundred"), progress=False)
    cases = _OPTIONS | {"a mix of 100 sources": {"dataset": "hundred"}}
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
    with serving(root, env=other) as theirs, serving(root) as ours:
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
    spent = (
        f"{name} {1e3 / statistics.median(r.by_process[1:]):.1f}" for name, r in readers.items()
    )
    print(f"the trainer's CPU seconds for a billion tokens: {'; '.join(spent)}")


def write_flat(dataset: Path, dtype: str = "uint16") -> Path:
    """The same tokens in one file, for the other readers."""
    flat, opened = dataset.with_suffix(f".{dtype}"), tokenreel.open_dataset(dataset)
    with flat.open("wb") as file:
        for source in opened.info.sources:
            file.writelines(document.astype(dtype) for document in opened.documents(source))
    release_files()  # or the shards could not be evicted from memory
    return flat
