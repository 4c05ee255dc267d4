"""Training straight from an S3 server that is 50 ms away. It needs MinIO.

MinIO reads a whole megabyte for each range, on the same cores. So most contenders have their ranges
answered by slow_link.py, and only their listings by MinIO.
"""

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
from tests.support import TEST_ACCOUNT, Process, free_port, wait_until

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
    "a loader alone": {},
    "through a server": {"served": True},
    "with document_mask": {"document_mask": True},
    "3 blocks of 256 rows, mixed": {"shuffle": "block", "block_rows": 256, "mix_blocks": 3},
    "a loader alone, from MinIO": {"minio": True},
}


def bench_bucket(bench: Bench) -> None:
    if not shutil.which("minio"):
        print("\nThe section `bucket` is left out: it needs minio (conda-forge's minio-server).")
        return
    before = dict(os.environ)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(TEST_ACCOUNT)
    folder = bench.scratch / "bucket"
    folder.mkdir()
    seeds = itertools.count()
    rounds: list[dict[str, dict[str, float]]] = [{} for _ in range(min(bench.rounds, 3))]
    with _minio(folder / "minio") as port:
        _push(folder)
        for found, (name, how) in itertools.product(rounds, _CONTENDERS.items()):
            settings = {key: value for key, value in how.items() if key != "minio"}
            with _link(port, "" if how.get("minio") else folder / "files") as counts:
                found[name] = _measure(counts, seed=next(seeds), **settings)
    shutil.rmtree(folder)
    os.environ.clear()
    os.environ.update(before)
    for unit in ("rows/s", "ms to a first batch", "bytes for 100 used", "requests for 100 rows"):
        results = [{name: found[unit] for name, found in each.items()} for each in rounds]
        show(f"From a bucket, {unit}", unit, results)


def _push(folder: Path) -> None:
    """To the bucket, and to a folder that is laid out like it."""
    files = [folder / f"{number}.bin" for number in range(_SHARDS)]
    for number, file in enumerate(files):  # id 0 ends a document, so they have 1,000 tokens
        np.random.default_rng(number).integers(0, 1000, _SHARD_TOKENS, dtype="<u4").tofile(file)
    flags = "--format=nanogpt", "--dtype=uint32", "--eos=0", "--out", folder / "large"
    subprocess.run([*TOKENREEL, "import", *files, *flags], check=True, **QUIET)
    for target in (_URL, folder / "files" / _URL.removeprefix("s3://")):
        subprocess.run([*TOKENREEL, "push", folder / "large", target], check=True, **QUIET)


@contextlib.contextmanager
def _link(port: int, files: Path | str) -> Iterator[Callable[[], tuple[int, ...]]]:
    """Gives a function that counts the requests and the bytes so far."""
    command = sys.executable, "-P", Path(__file__).with_name("slow_link.py"), port, _DELAY, files
    with Process(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as link:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{int(link.stdout.readline())}"

        def counts() -> tuple[int, ...]:
            print(file=link.stdin, flush=True)
            return tuple(map(int, link.stdout.readline().split()))

        yield counts


@contextlib.contextmanager
def _minio(folder: Path) -> Iterator[int]:
    """Gives its port, once the environment names it and it has the bucket."""
    import boto3

    port = free_port()
    secret = "benchmark"
    own = {"ROOT_USER": "test", "ROOT_PASSWORD": secret, "UPDATE": "off", "BROWSER": "off"}
    env = os.environ | {f"MINIO_{name}": value for name, value in own.items()}
    os.environ.update(AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", AWS_SECRET_ACCESS_KEY=secret)
    flags = f"--address=127.0.0.1:{port}", f"--certs-dir={folder.parent / 'certs'}"

    def created() -> object:
        with contextlib.suppress(Exception):
            return boto3.Session().client("s3").create_bucket(Bucket="data")
        return None

    with Process("minio", "server", folder, *flags, env=env, **QUIET):
        wait_until(created)
        yield port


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
        command = sys.executable, "-c", _READER, json.dumps(where | _RUN | settings)
        first, last = map(
            float, subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL).split()
        )
        requests, size = counts()
    return {
        "rows/s": _ROWS / (last - first),
        "ms to a first batch": first * 1e3,
        "bytes for 100 used": 100 * size / (_ROWS * _ROW_BYTES),
        "requests for 100 rows": 100 * requests / _ROWS,
    }
