"""Training straight from an S3 server that is 50 ms away. It needs SeaweedFS's `weed`."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import QUIET, TOKENREEL, Bench, serving, show
from tests.buckets import s3_server
from tests.support import TEST_ACCOUNT, Process

_DELAY = 0.05  # seconds
_SHARDS = 80
_SHARD_TOKENS = 6_250_000
_CACHE = _SHARDS * _SHARD_TOKENS * 4 // 20
_ROW_BYTES = 32 * 1024
_ROWS = 8000
_URL = "s3://data/sets/large"
_RUN = {"seq_len": _ROW_BYTES // 4, "global_batch_size": 8, "device": "numpy"}
_READER = f"""
import json, sys, time
from tokenreel import Loader

started = time.perf_counter()
with Loader(**json.loads(sys.argv[1]), max_steps={_ROWS // _RUN["global_batch_size"]}) as loader:
    times = [time.perf_counter() - started for _ in loader]
print(times[0], times[-1])
"""
_CONTENDERS = {
    "no server": {},
    "through a server": {"served": True},
    "with document_mask": {"document_mask": True},
    "block, 3 of 256 rows mixed": {"shuffle": "block", "block_rows": 256, "mix_blocks": 3},
}


def bench_bucket(bench: Bench) -> None:
    if not shutil.which("weed"):
        print("\nThe section `bucket` is left out: it needs SeaweedFS's weed.")
        return
    before = dict(os.environ)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(TEST_ACCOUNT)
    with _bucket(bench.scratch / "bucket") as counts:
        seeds = itertools.count()
        rounds = [
            {name: _measure(counts, seed=next(seeds), **how) for name, how in _CONTENDERS.items()}
            for _ in range(min(bench.rounds, 3))
        ]
    os.environ.clear()
    os.environ.update(before)
    for unit in ("rows/s", "ms to a first batch", "bytes for 100 used", "requests for 100 rows"):
        results = [{name: found[unit] for name, found in each.items()} for each in rounds]
        show(f"From a bucket, {unit}", unit, results)


@contextlib.contextmanager
def _bucket(folder: Path) -> Iterator[Callable[[], tuple[int, ...]]]:
    """Gives a function that counts the requests and the bytes so far."""
    (folder / "s3").mkdir(parents=True)
    files = [folder / f"{number}.bin" for number in range(_SHARDS)]
    for number, file in enumerate(files):  # id 0 ends a document, so they have 1,000 tokens
        np.random.default_rng(number).integers(0, 1000, _SHARD_TOKENS, dtype="<u4").tofile(file)
    flags = "--format=nanogpt", "--dtype=uint32", "--eos=0", "--out", folder / "large"
    subprocess.run([*TOKENREEL, "import", *files, *flags], check=True, **QUIET)
    with s3_server("seaweedfs", folder / "s3") as s3:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{s3.upstream}"
        subprocess.run([*TOKENREEL, "push", folder / "large", _URL], check=True, **QUIET)
        command = (
            sys.executable,
            "-P",
            Path(__file__).with_name("slow_link.py"),
            s3.upstream,
            _DELAY,
        )
        with Process(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as link:
            os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{int(link.stdout.readline())}"

            def counts() -> tuple[int, ...]:
                print(file=link.stdin, flush=True)
                return tuple(map(int, link.stdout.readline().split()))

            yield counts
    shutil.rmtree(folder)


def _measure(
    counts: Callable[[], tuple[int, ...]], served: bool = False, **settings: object
) -> dict[str, float]:
    """A new process reads with an empty cache."""
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        where = {"dataset": _URL}
        if served:
            server = stack.enter_context(serving(_URL, "--cache", cache, f"--cache-size={_CACHE}"))
            where = {"dataset": "large", "server": server.address}
        env = os.environ | {"TOKENREEL_CACHE": cache, "TOKENREEL_CACHE_SIZE": str(_CACHE)}
        before = counts()
        command = sys.executable, "-c", _READER, json.dumps(where | _RUN | settings)
        first, last = map(
            float, subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL).split()
        )
        requests, size = np.subtract(counts(), before)
    return {
        "rows/s": _ROWS / (last - first),
        "ms to a first batch": first * 1e3,
        "bytes for 100 used": 100 * size / (_ROWS * _ROW_BYTES),
        "requests for 100 rows": 100 * requests / _ROWS,
    }
