"""A file system on which every call takes milliseconds. It needs FUSE, with libfuse 2."""

import contextlib
import ctypes.util
import os
import random
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.environments import python_of
from benchmarks.measure import Bench, compare
from benchmarks.shards import RUN, linked, stepped
from tokenreel.store.records import read_head

_DELAY = 0.003  # seconds
_SHARDS = 150_000
_LOOP_ROWS = 200
_STEPS = 4000


def bench_latency(bench: Bench) -> None:
    if not (os.access("/dev/fuse", os.W_OK) and ctypes.util.find_library("fuse")):
        print("\nThe section `latency` is left out: it needs /dev/fuse and libfuse 2.")
        return
    dataset = linked(bench.scratch, _SHARDS)
    listed = read_head(dataset).manifest.shards()
    shards = [Path(shard.files["tokens"].path) for shard in listed]
    with (
        _mounted(dataset, bench.scratch / "slow", _DELAY) as slow,
        _mounted(dataset, bench.scratch / "quick", 0) as quick,
    ):

        def loader(mount: Path, **settings: object) -> float:
            return stepped(mount, _STEPS, **settings)["rows_a_second"]

        contenders = {
            "a loop of open and pread": partial(_loop, slow, shards),
            "that loop, with no delay": partial(_loop, quick, shards),
            "tokenreel, embedded": partial(loader, slow),
            "tokenreel, with no delay": partial(loader, quick),
            "tokenreel, with document_mask": partial(loader, slow, document_mask=True),
        }
        title = f"One row a step from {_SHARDS:,} shards, with {_DELAY * 1e3:g} ms for each call"
        compare(title, "rows/s", contenders, min(bench.rounds, 3))


def _loop(mount: Path, shards: list[Path]) -> float:
    size = 4 * RUN["seq_len"]
    started = time.perf_counter()
    for shard in random.sample(shards, _LOOP_ROWS):
        descriptor = os.open(mount / shard, os.O_RDONLY)
        assert len(os.pread(descriptor, size, size * random.randrange(10_000))) == size
        os.close(descriptor)
    return _LOOP_ROWS / (time.perf_counter() - started)


@contextlib.contextmanager
def _mounted(folder: Path, mount: Path, delay: float) -> Iterator[Path]:
    mount.mkdir()
    script = Path(__file__).with_name("slow_mount.py")
    with subprocess.Popen([python_of("fuse"), "-P", script, folder, mount, str(delay)]) as daemon:
        try:
            while not mount.is_mount() and daemon.poll() is None:
                time.sleep(0.1)
            yield mount
        finally:
            daemon.terminate()  # it unmounts as it ends
