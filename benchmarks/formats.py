"""Builds of other formats and sizes of input. It reads /proc, so it needs Linux."""

import contextlib
import gzip
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

from benchmarks.building import build_command, clear, megabytes_of, ours, texts_in
from benchmarks.measure import QUIET, Bench, compare

_SMALL_FILES = 100_000


def bench_formats(bench: Bench) -> None:
    plain = _one_file(bench)
    files = {
        name: plain.with_suffix(name) for name in (".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet")
    }
    files[".jsonl.gz"].write_bytes(gzip.compress(plain.read_bytes(), 6))
    files[".jsonl.zst"].write_bytes(pa.compress(plain.read_bytes(), "zstd", asbytes=True))
    table = pyarrow.json.read_json(plain, pyarrow.json.ReadOptions(block_size=2**26))
    pyarrow.parquet.write_table(table, files[".parquet"], row_group_size=1000)
    megabytes = megabytes_of(texts_in([plain]))
    contenders = {name: ours(bench, [file], megabytes) for name, file in files.items()}
    compare("Building from one file, by format", "MB/s", contenders, bench.rounds)


def bench_sizes(bench: Bench) -> None:
    once, ten, small = _one_file(bench), bench.scratch / "ten.jsonl", bench.scratch / "small"
    with ten.open("wb") as file:
        file.writelines([once.read_bytes()] * 10)
    text = "".join(texts_in([once])).replace("\0", " ")
    size = len(text) // _SMALL_FILES
    for number in range(_SMALL_FILES):
        path = small / f"{number // 1000}" / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text[number * size : (number + 1) * size], "utf-8")
    cases = {"the corpus": once, "ten times that": ten, f"as {_SMALL_FILES:,} .txt files": small}
    builds = {name: _Build(bench, inputs) for name, inputs in cases.items()}
    compare("Building, by size", "seconds", builds, min(bench.rounds, 3))
    for name, build in builds.items():
        print(f"{name}: {build.cores:.2f} cores busy, {build.peak / 1e3:.0f} MB at the peak")
    ten.unlink()


def _one_file(bench: Bench) -> Path:
    path = bench.scratch / "once.jsonl"
    path.write_bytes(b"".join(file.read_bytes().rstrip() + b"\n" for file in bench.corpus))
    return path


class _Build:
    """Calling it gives seconds. `peak` is the kB of the builder and its workers together."""

    def __init__(self, bench: Bench, inputs: Path) -> None:
        self._bench, self._command = bench, build_command(bench, [inputs])
        self.cores, self.peak = 0.0, 0

    def __call__(self) -> float:
        clear(self._bench)
        before, started, peaks = _children_cpu(), time.perf_counter(), {}
        with subprocess.Popen(self._command, **QUIET) as builder:
            while builder.poll() is None:
                with contextlib.suppress(OSError, TypeError):  # a process has just ended
                    lists = Path(f"/proc/{builder.pid}/task").glob("*/children")
                    for pid in [builder.pid, *" ".join(map(Path.read_text, lists)).split()]:
                        status = Path(f"/proc/{pid}/status").read_text()
                        peaks[pid] = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
                time.sleep(0.05)
        if builder.returncode:
            sys.exit(f"This build failed: {self._command}")
        seconds = time.perf_counter() - started
        self.cores = (_children_cpu() - before) / seconds
        self.peak = max(self.peak, sum(peaks.values()))
        return seconds


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
