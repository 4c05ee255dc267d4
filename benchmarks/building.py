"""Building, against peers and the encode-only limit: the tokenizer alone, with text in memory."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import tokenizers

from benchmarks.environments import python_of
from benchmarks.measure import QUIET, Bench, compare
from tokenreel.pool import usable_cores

_REPEATS = 5
_SAMPLE = 8  # the builders on the old tokenizers get one line in this many


def bench_building(bench: Bench) -> None:
    _bench_against_limit(bench, "Building", bench.corpus, bench.rounds)
    repeated = [
        bench.scratch / f"{n}-{file.name}" for n in range(_REPEATS) for file in bench.corpus
    ]
    for copy, file in zip(repeated, bench.corpus * _REPEATS, strict=True):
        shutil.copyfile(file, copy)
    _bench_against_limit(bench, f"Building {_REPEATS} copies", repeated, min(bench.rounds, 3))
    for copy in repeated:
        copy.unlink()
    if bench.peers:
        _bench_old_tokenizers(bench)


def _bench_against_limit(bench: Bench, title: str, files: list[Path], rounds: int) -> None:
    texts = texts_in(files)
    megabytes = megabytes_of(texts)

    def encode_only() -> float:
        compiled = tokenizers.Tokenizer.from_file(str(bench.tokenizer / "tokenizer.json")).compile()
        started = time.perf_counter()
        for first in range(0, len(texts), 2048):
            compiled.encode_batch(texts[first : first + 2048], add_special_tokens=False)
        return megabytes / (time.perf_counter() - started)

    contenders = {"encode-only limit": encode_only, "tokenreel": ours(bench, files, megabytes)}
    if bench.peers:
        contenders["gigatoken"] = _peer(bench, "gigatoken", files, megabytes)
    compare(title, "MB/s", contenders, rounds, list(contenders)[2:])
    print(f"{megabytes:.0f} MB of text, with start-up and fsync")


def _bench_old_tokenizers(bench: Bench) -> None:
    cores = usable_cores()
    sample = [bench.scratch / "sample" / f"{number}.jsonl" for number in range(cores)]
    sample[0].parent.mkdir()
    lines = [line for file in bench.corpus for line in file.read_bytes().splitlines()[::_SAMPLE]]
    for number, file in enumerate(sample):
        file.write_bytes(b"\n".join(lines[number::cores]))
    megabytes = megabytes_of(texts_in(sample))
    contenders = {
        "datatrove, tokenizers 0.23": _peer(bench, "datatrove", sample, megabytes),
        "tokenreel, tokenizers 0.23": ours(bench, sample, megabytes, python_of("old-tokenizers")),
        "tokenreel, tokenizers 1.0": ours(bench, sample, megabytes),
    }
    compare(f"Building a sample of {megabytes:.0f} MB", "MB/s", contenders, min(bench.rounds, 3))


def texts_in(files: list[Path]) -> list[str]:
    return [json.loads(line)["text"] for file in files for line in file.open("rb") if line.strip()]


def megabytes_of(texts: list[str]) -> float:
    return sum(len(text.encode()) for text in texts) / 1e6


def build_command(bench: Bench, inputs: list[Path], python: Path | str = sys.executable) -> list:
    flags = "--tokenizer", bench.tokenizer, "--out", bench.scratch / "out"
    return [python, "-m", "tokenreel", "build", *inputs, *flags]


def ours(
    bench: Bench, inputs: list[Path], megabytes: float, python: Path | str = sys.executable
) -> Callable[[], float]:
    return lambda: megabytes / _seconds(bench, build_command(bench, inputs, python))


def _peer(bench: Bench, name: str, inputs: list[Path], megabytes: float) -> Callable[[], float]:
    script = python_of(name), "-P", Path(__file__).with_name("builders.py")
    command = [*script, name, bench.tokenizer, bench.scratch / "out", *inputs]
    return lambda: megabytes / _seconds(bench, command)


def clear(bench: Bench) -> None:
    shutil.rmtree(bench.scratch / "out", ignore_errors=True)
    os.sync()  # or the build's own fsync would wait for what came before it


def _seconds(bench: Bench, command: list) -> float:
    clear(bench)
    started = time.perf_counter()
    subprocess.run(command, check=True, **QUIET)
    return time.perf_counter() - started
