"""Training from a bucket, with a server or without: by range, and through a cache."""

import contextlib
import itertools
import json
import pickle
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import tokenreel
from tests.buckets import keys, unreliable
from tests.support import (
    Service,
    build,
    drop_checksums,
    make_texts,
    marks,
    metric,
    plainly,
    run,
    wait_until,
    write_jsonl,
)
from tokenreel import DataError, Loader, NotFoundError, UnavailableError
from tokenreel.store.remote.places import open_place
from tokenreel.store.remote.transfer import copy_dataset

SMALL = {"seq_len": 32, "global_batch_size": 8, "device": "numpy"}
ROW = 32 * 1024
WIDE = {"seq_len": ROW // 4, "global_batch_size": 16, "device": "numpy"}


def push(dataset, url):
    copy_dataset(open_place(dataset), open_place(url))
    return url


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENREEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def patient(monkeypatch):
    """For counting requests: on a busy machine, some would lag and be made again."""
    monkeypatch.setattr("tokenreel.store.remote.requests._MOST_REPEATS", 0)
    monkeypatch.setattr("tokenreel.store.remote.ranged._PATIENCE", 60)


@pytest.fixture(scope="module")
def small(tmp_path_factory, s3_session):
    top = tmp_path_factory.mktemp("small")
    build(write_jsonl(top / "a.jsonl", make_texts(1500)), top / "data", unit_bytes=6000)
    return top / "data", push(top / "data", "s3://data/small/data")


@pytest.fixture(scope="module")
def large(tmp_path_factory, s3_session):
    """40 MB of four-byte tokens, in shards of more than one piece."""
    top = tmp_path_factory.mktemp("large")
    for number in range(8):
        tokens = np.random.default_rng(number).integers(0, 1000, 1_250_000, dtype="<u4")
        tokens.tofile(top / f"{number}.bin")
    flags = "--format=nanogpt", "--dtype=uint32", "--eos=0", "--out", top / "data"
    run("import", *sorted(top.glob("*.bin")), *flags)
    return top / "data", push(top / "data", "s3://data/large/data")


def held(cache):
    sizes = []
    for path in cache.rglob("files/*-*"):
        with contextlib.suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return sum(sizes)


def fetched(s3, kind=""):
    """The requests for shards' files, and their bytes."""
    sizes = [size for path, size in s3.sent if "/shards/" in path and path.endswith(kind)]
    return len(sizes), sum(sizes)


@pytest.mark.parametrize("size", ["6kB", "1GB"])
@pytest.mark.parametrize(
    "options",
    [
        {"document_mask": True, "shift": True},
        {"layout": "documents", "bucket_steps": 2},
        {"layout": "bestfit", "document_mask": True},
        {"shuffle": "block", "block_rows": 16, "mix_blocks": 3},
    ],
    ids=["packed", "documents", "bestfit", "mixed blocks"],
)
def test_a_loader_gives_a_local_runs_batches(s3, small, cache, monkeypatch, options, size):
    local, url = small
    monkeypatch.setenv("TOKENREEL_CACHE_SIZE", size)
    options = SMALL | options | {"max_steps": 5, "rank": 1, "world_size": 2}
    with Loader(url, **options) as loader, Loader(local, **options) as expected:
        assert plainly(loader) == plainly(expected)
        assert loader.state_dict() == expected.state_dict()
    assert held(cache) <= tokenreel.parsing.parse_size(size)


def test_all_else_that_a_loader_does_works_from_a_bucket(s3, small, tmp_path):
    local, url = small
    s3.fault = unreliable()
    options = SMALL | {"max_steps": 4}
    sources = {"far": f"{url}:default", "near": "default"}
    with Loader(url, **options) as loader, Loader(local, **options) as expected:
        assert loader.explain(2) == expected.explain(2)
        s3.fault = lambda method, path: None
        for each in (loader, expected):
            each.amend(quarantine=[("default", 3)], global_batch_size=4)
        assert loader.locate(("default", 3)) == expected.locate(("default", 3))
        assert loader.digest(range(4)) == expected.digest(range(4))
    mixed = Loader(local, **options, sources=sources)
    same = Loader(local, **options, sources=sources | {"far": f"{local}:default"})
    assert plainly(mixed) == plainly(same)
    dataset = pickle.loads(pickle.dumps(tokenreel.open_dataset(url)))
    row = pickle.loads(pickle.dumps(dataset.rows(seq_len=32)))[7]["input_ids"]
    assert (row == tokenreel.open_dataset(local).rows(seq_len=32)[7]["input_ids"]).all()
    assert run("info", url).stdout == run("info", local).stdout
    with pytest.raises(NotFoundError, match=f"{s3.top}/none is not a dataset"):
        Loader(f"{s3.top}/none", **SMALL)


@pytest.mark.parametrize(
    ("options", "cached"),
    [
        ({}, False),
        ({"document_mask": True}, False),
        ({"layout": "bestfit", "global_batch_size": 2}, False),
        ({"shuffle": "window", "block_rows": 64, "global_batch_size": 64}, True),
    ],
    ids=["full", "mask", "bestfit", "window"],
)
def test_the_plan_chooses_the_way_and_forecasts_it(
    s3, large, patient, monkeypatch, tmp_path, options, cached
):
    local, url = large
    monkeypatch.setenv("TOKENREEL_CACHE_SIZE", "24MB")
    settings = {"seq_len": ROW // 4, "global_batch_size": 16} | options
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    flags = "--settings", tmp_path / "run.yaml", "--max-steps=8", "--json"
    forecast = json.loads(run("plan", url, *flags).stdout)["bucket"]
    s3.sent.clear()
    with Loader(url, **settings, max_steps=8, device="numpy") as loader:
        assert marks(loader, 8) == marks(Loader(local, **settings, device="numpy"), 8)
    requests, size = fetched(s3)
    assert forecast["cached"] == cached
    assert 0.6 < requests / forecast["requests"] < 1.5
    assert 0.6 < size / forecast["bytes"] < 1.5
    assert size < 2.5 * 8 * settings["global_batch_size"] * ROW


def test_a_full_shuffle_fetches_little_more_than_it_uses(s3, large, patient, monkeypatch):
    local, url = large
    monkeypatch.setenv("TOKENREEL_CACHE_SIZE", "2MB")
    with Loader(url, **WIDE, max_steps=8) as loader:
        assert marks(loader, 8) == marks(Loader(local, **WIDE), 8)
    assert fetched(s3, ".checksums")[0] == 8
    assert fetched(s3)[1] < 1.3 * 128 * ROW
    flags = "--seq-len=8192", "--global-batch-size=16", "--max-steps=8", "--cache-size=2MB"
    assert "rows are read by range: about 136 requests" in run("plan", local, *flags).stdout


def test_requests_are_in_flight_together_and_a_straggler_is_asked_for_again(s3, large, monkeypatch):
    local, url = large
    monkeypatch.setenv("TOKENREEL_CACHE_SIZE", "2MB")
    options = WIDE | {"global_batch_size": 128, "max_steps": 1}
    count, together, never = itertools.count(), threading.Barrier(100), threading.Event()

    def fault(method, path):
        number = next(count) if path.endswith(".tokens") else 100
        if number < 100:
            together.wait(30)
        if number == 0:
            never.wait(60)

    s3.fault = fault
    with Loader(url, **options, timeout=30) as loader:
        assert marks(loader, 1) == marks(Loader(local, **options), 1)
    never.set()
    assert not together.broken


def test_a_program_ends_cleanly_with_requests_under_way(s3, large):
    s3.fault = lambda method, path: time.sleep(0.3 * path.endswith(".tokens"))
    script = f"import tokenreel; next(iter(loader := tokenreel.Loader({large[1]!r}, **{WIDE})))"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 0
    assert not [
        line for line in ended.stderr.splitlines() if not line.startswith(("tokenreel", " "))
    ]


def test_a_forked_child_is_refused_and_does_not_hang(s3, small):
    script = f"""import os, tokenreel
dataset = tokenreel.open_dataset({small[1]!r})
if os.fork():
    os.wait()
else:
    next(dataset.documents())"""
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert ended.returncode == 0
    assert "UsageError: a bucket cannot be read after a fork" in ended.stderr


def test_what_is_cached_is_served_while_the_bucket_hangs(s3, small, tmp_path):
    local, url = small
    options = SMALL | {"global_batch_size": 512, "timeout": 5}
    with Service("serve", url, "--cache", tmp_path / "shared") as server:
        assert plainly(Loader("data", server=server.address, **options))
        wait_until(lambda: not list(tmp_path.glob("shared/files/*.part")))
        back = threading.Event()
        s3.fault = lambda method, path: back.wait(60) and None
        time.sleep(2)  # so that the manifest is due for another look
        seen = plainly(Loader("data", server=server.address, **options))
        back.set()
    assert seen == plainly(Loader(local, **options))


@pytest.mark.parametrize("checksums", [True, False])
def test_workers_share_a_cache_within_its_limit(s3, small, tmp_path, caplog, checksums):
    local = shutil.copytree(small[0], tmp_path / "data")
    push(local if checksums else drop_checksums(local), f"{s3.top}/data")
    cache, limit = tmp_path / "shared", 70_000
    s3.sent.clear()
    flags = "--cache", cache, "--cache-size", limit, "--workers", 2
    with Service("serve", s3.top, *flags, stderr=subprocess.DEVNULL) as server:
        assert fetched(s3) == (0, 0)
        in_order = SMALL | {"shuffle": "window", "block_rows": 16, "global_batch_size": 64}
        for options in (in_order, SMALL | {"max_steps": 2}):
            assert "again and again" not in caplog.text
            with Loader("data", server=server.address, **options) as loader:
                for batch, other in zip(loader, Loader(small[0], **options), strict=True):
                    assert plainly([batch]) == plainly([other])
                    assert held(cache) <= limit
    assert held(cache) > 0
    assert ("will fetch the same shards again and again" in caplog.text) != checksums


@pytest.mark.parametrize("checksums", [True, False])
def test_a_damaged_cache_is_fetched_again_and_counted(s3, small, tmp_path, checksums):
    local = shutil.copytree(small[0], tmp_path / "data")
    push(local if checksums else drop_checksums(local), f"{s3.top}/data")
    options = SMALL | {"global_batch_size": 512, "document_mask": True}
    expected = plainly(Loader(small[0], **options))
    flags = "--cache", tmp_path / "shared", "--http", "127.0.0.1:0"
    with Service("serve", s3.top, *flags, stderr=subprocess.DEVNULL) as server:
        assert plainly(Loader("data", server=server.address, **options)) == expected
        assert metric(server.http, "tokenreel_mended_total") == 0
        wait_until(lambda: not list(tmp_path.glob("shared/files/*.part")))
        copies = [*tmp_path.glob("shared/files/*-*"), *tmp_path.glob("shared/*/*/manifest/*.json")]
        for path in copies:
            path.write_bytes(bytes(byte ^ 1 for byte in path.read_bytes()))
        assert plainly(Loader("data", server=server.address, **options)) == expected
        mended = metric(server.http, 'tokenreel_mended_total{kind="cache"}')
    assert 20 < mended <= 2 * len(copies)  # a file's checksums are dropped with it


@pytest.mark.parametrize("damage", ["reversed", "cut", "deleted"])
def test_a_damaged_object_is_named_until_it_is_put_right(s3, small, damage):
    local, url = small[0], push(small[0], f"{s3.top}/data")
    first = min(key for key in keys(s3) if key.endswith(".tokens"))
    good = s3.client.get_object(Bucket="data", Key=first)["Body"].read()
    s3.client.delete_object(Bucket="data", Key=first)
    if damage != "deleted":
        s3.client.put_object(
            Bucket="data", Key=first, Body=good[:9] if damage == "cut" else good[::-1]
        )
    options = SMALL | {"shuffle": "none", "max_steps": 3}
    with Loader(url, **options) as loader:
        with pytest.raises(DataError, match=f"{first} is (damaged|shorter|missing)"):
            next(iter(loader))
        s3.client.put_object(Bucket="data", Key=first, Body=good)
        assert plainly(loader) == plainly(Loader(local, **options))


def test_a_server_fetches_ahead_and_sees_appends(s3, tmp_path):
    inputs = [write_jsonl(tmp_path / f"{name}.jsonl", make_texts(100, name)) for name in "ab"]
    local, options = tmp_path / "data", SMALL | {"shuffle": "none"}
    build(inputs[:1], local, unit_bytes=1024)
    url = push(local, f"{s3.top}/data")
    shards = sum(key.endswith(".tokens") for key in keys(s3))
    s3.sent.clear()
    with Service("serve", url, "--cache", tmp_path / "shared") as server:
        loader = Loader("data", server=server.address, **options, prefetch_steps=1)
        marks(loader, 2)
        wait_until(lambda: fetched(s3, ".tokens")[0] > 2)
        loader.seek(step=0)
        assert plainly(loader) == plainly(Loader(local, **options))
        assert fetched(s3, ".tokens")[0] < 2 * shards  # a few may lag, and be asked for again

        build(inputs, local, unit_bytes=1024)
        push(local, url)
        grown = tokenreel.open_dataset(local).info
        wait_until(lambda: Loader("data", server=server.address, **options).info == grown)


@pytest.mark.parametrize("served", [True, False])
def test_an_outage_is_waited_out_until_the_timeout(s3, small, tmp_path, monkeypatch, served):
    local, url = small
    monkeypatch.setenv("TOKENREEL_CACHE_SIZE", "1kB")
    options = SMALL | {"max_steps": 3, "prefetch_steps": 1}
    with contextlib.ExitStack() as stack:
        where = {"dataset": url}
        if served:
            flags = "--cache", tmp_path / "shared", "--cache-size", "1kB"
            server = stack.enter_context(Service("serve", url, *flags, stderr=subprocess.DEVNULL))
            where = {"dataset": "data", "server": server.address}
        waiting = stack.enter_context(Loader(**where, **options, timeout=60))
        hasty = stack.enter_context(Loader(**where, **options, timeout=8))
        s3.fault = lambda method, path: "refuse" if "/shards/" in path else None
        seen = []
        reader = threading.Thread(target=lambda: seen.extend(plainly(waiting)))
        reader.start()
        with pytest.raises(UnavailableError, match=f"no batch came in 8 s.*(reach|reading) {url}"):
            next(iter(hasty))
        s3.fault = lambda method, path: None
        reader.join()
    assert seen == plainly(Loader(local, **options))
