"""How builds of awkward inputs use the cores and memory. It reads /proc, so it needs Linux."""

import contextlib
import gzip
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

_SMALL_FILES = 100_000


def bench_inputs(corpus: Path, tokenizer: Path, scratch: Path) -> None:
    data = b"".join(file.read_bytes().rstrip() + b"\n" for file in sorted(corpus.glob("*.jsonl")))
    (scratch / "once.jsonl").write_bytes(data)
    (scratch / "once.jsonl.gz").write_bytes(gzip.compress(data, 3))
    with (scratch / "ten.jsonl").open("wb") as file:
        file.writelines([data] * 10)
    text = "".join(json.loads(line)["text"] for line in data.splitlines() if line.strip())
    size = len(text) // _SMALL_FILES
    for number in range(_SMALL_FILES):
        path = scratch / "small" / f"{number // 1000}" / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text[number * size : (number + 1) * size].replace("\0", " "), "utf-8")

    print(f"\n{'Building, one run each':28}{'seconds':>8}{'cores busy':>12}{'peak MB':>9}")
    for title, name in {
        "one .jsonl": "once.jsonl",
        "ten times that": "ten.jsonl",
        "one .jsonl.gz": "once.jsonl.gz",
        f"{_SMALL_FILES:,} .txt files": "small",
    }.items():
        seconds, cpu, peak = _build(scratch / name, tokenizer, scratch / "out")
        print(f"{title:28}{seconds:8.1f}{cpu / seconds:12.2f}{peak / 1e3:9.0f}", flush=True)


def _build(inputs: Path, tokenizer: Path, out: Path) -> tuple[float, float, int]:
    """Seconds, CPU seconds, and the peak kB of the builder and its workers together."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()  # or the build's own fsync would wait for the inputs just written
    command = [
        sys.executable,
        "-m",
        "tokenreel",
        "build",
        inputs,
        "--tokenizer",
        tokenizer,
        "--out",
        out,
    ]
    before, started, peaks = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter(), {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as builder:
        while builder.poll() is None:
            with contextlib.suppress(OSError, TypeError):  # a process has just ended
                lists = Path(f"/proc/{builder.pid}/task").glob("*/children")
                for pid in [builder.pid, *" ".join(map(Path.read_text, lists)).split()]:
                    peaks[pid] = int(
                        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
                    )
            time.sleep(0.05)
    if builder.returncode:
        sys.exit(f"The build of {inputs} failed.")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return time.perf_counter() - started, cpu, sum(peaks.values())
