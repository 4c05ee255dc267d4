"""Damages a random byte of a random file, at a random moment. No batch may be wrong.

`make chaos` does it 10,000 times, and prints what came of them.
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.buckets import keys
from tests.support import (
    Service,
    build,
    drop_checksums,
    make_texts,
    metric,
    wait_until,
    write_jsonl,
)
from tests.test_chaos import long_form
from tokenreel import DataError, Loader
from tokenreel.store import mended
from tokenreel.store.remote.places import open_place
from tokenreel.store.remote.transfer import copy_dataset

STEPS = 5  # about one pass
RUNS = [
    {"seq_len": 64, "global_batch_size": 96},
    {"seq_len": 64, "global_batch_size": 96, "document_mask": True, "shift": True},
    {"seq_len": 64, "global_batch_size": 192, "layout": "documents"},
    {"seq_len": 64, "global_batch_size": 96, "layout": "bestfit", "document_mask": True},
]


class Object(NamedTuple):
    """One in a bucket, with the methods of a path."""

    s3: object
    key: str

    @property
    def suffix(self):
        return Path(self.key).suffix

    @property
    def stem(self):
        return Path(self.key).stem

    def read_bytes(self):
        return self.s3.client.get_object(Bucket="data", Key=self.key)["Body"].read()

    def write_bytes(self, data):
        self.s3.client.put_object(Bucket="data", Key=self.key, Body=data)


def overwrite(file, data):
    """In place, so that whatever has it open or mapped sees the change."""
    if isinstance(file, Object):
        return file.write_bytes(data)
    with open(os.open(file, os.O_WRONLY | os.O_CREAT), "wb") as opened:
        opened.write(data)
        return opened.truncate()


def damage(rng, originals):
    """New content for one file, or for two."""
    file = rng.choice(list(originals))
    data = bytearray(originals[file])
    at = rng.randrange(len(data))
    kind = rng.choice(["flip", "flip", "cut", "swap bytes", "swap files"])
    others = [f for f in originals if f.suffix == file.suffix and originals[f] != data]
    if kind == "swap files" and others:
        other = rng.choice(others)
        return {file: originals[other], other: originals[file]}
    if kind == "cut":
        return {file: data[:at]}
    if kind == "swap bytes" and data[at] != data[to := rng.randrange(len(data))]:
        data[at], data[to] = data[to], data[at]
    else:
        data[at] ^= 1 << rng.randrange(8)
    return {file: data}


def results(where, options, explaining=True):
    """Each step's inputs, and then an explanation. It pauses before all, and after each."""
    yield None
    more = {"prefetch_steps": 1, "epoch_end": "carry", "max_steps": STEPS}
    with Loader(**where, **options, **more, device="numpy", timeout=60) as loader:
        for batch in loader.forever():
            yield {key: value.tobytes() for key, value in batch.items()}
        if explaining:
            yield loader.explain(0).rows


def files_in(*folders):
    paths = (path for folder in folders for path in sorted(folder.rglob("*")))
    return [p for p in paths if p.is_file() and p.stat().st_size and p.suffix != ".receipt"]


@pytest.mark.parametrize("faults", [120, long_form(10_000)])
def test_no_damage_changes_a_batch_or_kills_a_process(s3, tmp_path, monkeypatch, faults):
    data, cache = tmp_path / "root/data", tmp_path / "cache"
    monkeypatch.setenv("TOKENREEL_CACHE", str(cache))
    build(write_jsonl(tmp_path / "a.jsonl", make_texts(800)), data, unit_bytes=16_000)
    copy_dataset(open_place(data), open_place(f"{s3.top}/data"))
    objects = [Object(s3, key) for key in keys(s3) if not key.endswith(".receipt")]
    old = drop_checksums(shutil.copytree(data, tmp_path / "old"))
    copy_dataset(open_place(old), open_place(f"{s3.top}/old"))
    expected = [list(results({"dataset": data}, options)) for options in RUNS]
    for name, options in itertools.product(("data", "old"), RUNS):  # to fill the cache
        list(results({"dataset": f"{s3.top}/{name}"}, options))
    wait_until(lambda: not list(cache.rglob("*.part")))
    [mirrors] = cache.glob("buckets/*/data")
    local = files_in(data, cache / "indexes")
    pieces = [*cache.glob("buckets/files/*-0"), *files_in(mirrors, cache / "indexes")]
    copies = [*cache.glob("buckets/files/*-checked"), *files_in(mirrors.parent / "old")]
    originals = {file: file.read_bytes() for file in [*local, *pieces, *copies, *objects]}
    in_process = []
    monkeypatch.setattr(mended, "listeners", [in_process.append])

    rng = random.Random(int(os.environ.get("SEED", 0)))
    outcomes = collections.defaultdict(collections.Counter)
    serve = functools.partial(Service, "serve", "--http=127.0.0.1:0", stderr=subprocess.DEVNULL)
    with serve(data.parent) as server, serve(s3.top, "--cache", cache / "buckets") as on_bucket:
        servers = {each.address: each for each in (server, on_bucket)}
        ways = {
            "embedded, mmap": ({"dataset": data}, local, 3),
            "embedded, pread": ({"dataset": data}, local, 3),
            "remote": ({"dataset": "data", "server": server.address}, local, 5),
            "bucket's cache": ({"dataset": f"{s3.top}/data"}, pieces, 3),
            "bucket's cache, from 0.1": ({"dataset": f"{s3.top}/old"}, copies, 1),
            "server's cache": ({"dataset": "data", "server": on_bucket.address}, pieces, 1),
            "server's cache, from 0.1": (
                {"dataset": "old", "server": on_bucket.address},
                copies,
                1,
            ),
            "bucket's objects": ({"dataset": f"{s3.top}/data"}, objects, 1),
        }
        counted = collections.Counter()
        for number in range(faults):
            [way] = rng.choices(list(ways), [weight for *_, weight in ways.values()])
            where, files, _ = ways[way]
            run, moment = rng.randrange(len(RUNS)), rng.choice([0, 0, 1, 2])
            changes = damage(rng, {file: originals[file] for file in files})
            explaining = any(file.suffix in (".origins", ".json") for file in changes)
            in_process.clear()
            for folder in (data, mirrors, mirrors.parent / "old"):  # so that servers open it afresh
                os.utime(next(folder.glob("manifest/*.json")))
            with monkeypatch.context() as patch:
                patch.setenv("TOKENREEL_READ_WITH", "pread" if "pread" in way else "auto")
                if files is objects:
                    patch.setenv("TOKENREEL_CACHE_SIZE", "1kB")
                    patch.setenv("TOKENREEL_CACHE", str(tmp_path / "other cache"))
                try:
                    with contextlib.closing(results(where, RUNS[run], explaining)) as seen:
                        for step, result in enumerate(seen):
                            assert result == expected[run][step], (number, way, list(changes))
                            if step == moment:
                                for file, content in changes.items():
                                    overwrite(file, bytes(content))
                    outcome = "mended" if in_process else "harmless"
                except DataError as error:
                    assert "cache" not in way, (number, list(changes), error)  # noqa: PT017
                    assert any(file.stem in str(error) for file in changes), error  # noqa: PT017
                    outcome = "refused"
            if address := where.get("server"):
                before = counted[address]
                counted[address] = metric(servers[address].http, "tokenreel_mended_total")
                outcome = "mended" if counted[address] > before else outcome
            assert outcome != "refused" or all(file.suffix != ".index" for file in changes)
            outcomes[way][outcome] += 1
            for file in changes:
                overwrite(file, originals[file])
        assert server.poll() is on_bucket.poll() is None
    total = sum(outcomes.values(), collections.Counter())
    print(f"\n{faults:,} faults, none wrong: {dict(total)}")
    print(*(f"  {way}: {dict(counts)}" for way, counts in sorted(outcomes.items())), sep="\n")
    assert total.keys() == {"mended", "refused", "harmless"}
