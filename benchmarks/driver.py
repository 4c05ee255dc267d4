"""The driver's share of a build from many packed files, and how much of them is fetched."""

import gzip
import io
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.building import clear
from benchmarks.measure import Bench
from tests.builder.hub_stand_in import REPO, Hub

_FILES = 64
_PARTS = 8  # of the corpus; each file is one, and so one Parquet row group of over 16 MiB
_BUILD = """import os, sys, tokenreel
tokenreel.build(sys.argv[1], tokenizer=sys.argv[2], out=sys.argv[3], progress=False)
times = os.times()
print(times.user + times.system, times.children_user + times.children_system)"""


def bench_driver(bench: Bench) -> None:
    lines = [line for file in bench.corpus for line in file.read_bytes().splitlines(keepends=True)]
    parts = [lines[number::_PARTS] for number in range(_PARTS)]
    packers = {
        ".jsonl.gz": lambda part: gzip.compress(b"".join(part), 6),
        ".jsonl.zst": lambda part: pa.compress(b"".join(part), "zstd", asbytes=True),
        ".parquet": _parquet,
    }
    print(f"\nBuilding from {_FILES} files")
    print(f"{'':14}{'CPU seconds':14}{'in the driver':16}{'and from a Hub':17}fetched")
    for suffix, pack in packers.items():
        packed = list(map(pack, parts))
        files = {f"data/{n:02}{suffix}": packed[n % _PARTS] for n in range(_FILES)}
        (bench.scratch / "data").mkdir(exist_ok=True)
        for name, data in files.items():
            (bench.scratch / name).write_bytes(data)
        seconds, local = _build(bench, bench.scratch / "data", None)
        for name in files:
            (bench.scratch / name).unlink()
        with Hub() as hub:
            hub.commit(files)
            environment = hub.environment(bench.scratch / "hf")
            _, remote = _build(bench, f"hf://datasets/{REPO}/data", environment)
            hub.shutdown()
        fetched = hub.bytes_sent / sum(map(len, files.values()))
        print(f"{suffix:14}{seconds:<14.1f}{local:<16.1%}{remote:<17.1%}{fetched:.2f}", flush=True)


def _parquet(lines: list[bytes]) -> bytes:
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(list(map(json.loads, lines))), out)
    return out.getvalue()


def _build(bench: Bench, inputs: object, environment: dict[str, str] | None) -> tuple[float, float]:
    """All CPU seconds, and the driver's share."""
    clear(bench)
    command = sys.executable, "-c", _BUILD, str(inputs), bench.tokenizer, bench.scratch / "out"
    said = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    driver, workers = map(float, said.stdout.split())
    return driver + workers, driver / (driver + workers)
