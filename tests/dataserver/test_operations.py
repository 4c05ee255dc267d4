"""Damage, workers, metrics, logs, status and large datasets."""

import json
import os
import resource
import shutil
import signal
import subprocess
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tokenreel
from tests.support import (
    BIG,
    Service,
    build,
    children,
    drop_checksums,
    marks,
    run,
    unchecked_record,
    wait_until,
    write_jsonl,
)
from tokenreel import DataError, Loader


def zeroed(path):
    return bytes(path.stat().st_size)


def replace(path, data):
    path.with_name("new").write_bytes(data)
    path.with_name("new").replace(path)


def overwrite(path):
    data, times = zeroed(path), path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


DAMAGE = {
    "cut": lambda path: os.truncate(path, 0),
    "deleted": lambda path: path.unlink(),
    "replaced": lambda path: replace(path, zeroed(path)),
    "overwritten": overwrite,
}


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_shard_damaged_under_a_stream_is_data_loss_for_that_dataset_alone(
    mix, tmp_path, damage, checksums
):
    for name in ("hurt", "whole"):
        shutil.copytree(mix, tmp_path / name)
    if not checksums:
        drop_checksums(tmp_path / "hurt")
    shard = min(tmp_path.glob("hurt/shards/prose/train*.tokens"))
    original, expected, seen = shard.read_bytes(), marks(Loader(mix, **BIG).forever(), 100), []
    with (
        Service("serve", tmp_path) as server,
        Loader("hurt", server=server.address, **BIG) as loader,
    ):
        seen += marks(loader.forever(), 2)
        DAMAGE[damage](shard)
        if checksums and damage in ("deleted", "replaced"):  # the good file is still open
            assert seen + marks(loader.forever(), 98) == expected
            return
        with pytest.raises(DataError, match=shard.name):
            seen.extend(marks(loader.forever(), 1)[0] for _ in range(98))
        with Loader("whole", server=server.address, **BIG) as other:
            assert marks(other.forever(), 3) == expected[:3]
        replace(shard, original)
        assert seen + marks(loader.forever(), 100 - len(seen)) == expected


def test_verify_sha256_checks_content_before_serving_it(mix, tmp_path):
    hurt = drop_checksums(shutil.copytree(mix, tmp_path / "hurt"))
    shard = min(hurt.glob("shards/prose/train*.tokens"))
    shard.write_bytes(b"\1" + shard.read_bytes()[1:])
    with (
        Service("serve", tmp_path, "--verify", "sha256") as server,
        pytest.raises(DataError, match=f"{shard.name} is damaged"),
    ):
        next(iter(Loader("hurt", server=server.address, document_mask=True, **BIG)))


def scrape(server):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.metrics) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.parametrize("workers", [1, 3])
def test_metrics_logs_and_status_cover_every_worker(root, tmp_path, workers):
    flags = "--workers", workers, "--http", "127.0.0.1:0"
    with (tmp_path / "log").open("w") as log, Service("serve", root, *flags, stderr=log) as server:
        server.metrics = f"http://{server.stdout.readline().split()[-1]}/metrics"
        assert (
            "it is taken"
            in run("serve", root, "--listen", server.address, "--workers", 2, ok=False).stderr
        )
        for _ in range(6):
            with Loader("mix", server=server.address, **BIG, max_steps=3) as loader:
                list(loader.forever())
        with pytest.raises(tokenreel.NotFoundError):
            Loader("absent", server=server.address, **BIG)
        expected = {
            ("tokenreel_tokens_served_total", "mix"): 18 * 4096 * 128,
            ("tokenreel_bytes_served_total", "mix"): 18 * 4096 * 256,
            ("tokenreel_read_seconds_count",): 18,
            ("tokenreel_streams",): 0,
            ("tokenreel_calls_total", "NOT_FOUND", "ResolvePlan"): 1,
            ("tokenreel_call_seconds_count", "DescribeDataset"): 6,
            ("tokenreel_dataset_tokens", "mix", "complete"): loader.info.tokens,
        }
        wait_until(lambda: expected.items() <= scrape(server).items())

        ranks = [
            Loader("mix", server=server.address, rank=r, world_size=4, **BIG) for r in range(3)
        ]
        for loader, steps in zip(ranks, (300, 1, 300), strict=True):
            marks(loader.forever(), steps)

        def lines():
            return run("status", "--streams", "--server", server.address).stdout.splitlines()

        wait_until(
            lambda: [line.endswith("<- straggler") for line in lines()[2:]] == [False, True, False]
        )
        assert "mix (train), seed 0, 3 of 4 ranks connected" in lines()[0]
        for loader in ranks:
            loader.close()
        wait_until(lambda: lines() == ["No trainer is connected."])
        server.terminate()
        assert server.wait() == 0
    events = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert sum(event["event"] == "stream opened" for event in events) == 9
    assert [event["code"] for event in events if event["event"] == "refused"] == ["NOT_FOUND"]


def test_a_dead_worker_is_replaced_and_none_outlives_the_server(root, mix):
    with Service("serve", root, "--workers", 2) as server:
        with Loader("mix", server=server.address, **BIG) as loader:
            seen = marks(loader.forever(), 2)
            for worker in children(server):
                os.kill(worker, signal.SIGKILL)
            assert seen + marks(loader.forever(), 98) == marks(Loader(mix, **BIG).forever(), 100)
        server.kill()
        assert server.stdout.read() == ""

    def port_is_free():
        result = subprocess.run(
            ["pgrep", "-f", f"tokenreel.wire.workers {server.pid}$"], capture_output=True
        )
        return not result.stdout

    wait_until(port_is_free)


def test_the_builders_metrics_show_its_progress(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["abc"])
    (tmp_path / "r.yaml").write_text("{tokenizer: bytes, sources: {a: {inputs: a.jsonl}}}")
    flags = "--allow", tmp_path, "--recipe", tmp_path / "r.yaml", "--http", "127.0.0.1:0"
    with Service("builder", tmp_path / "root", *flags) as server:
        server.metrics = f"http://{server.stdout.readline().split()[-1]}/metrics"
        wait_until(lambda: scrape(server).get(("tokenreel_build_tokens", "r", "complete")) == 4)


def test_20000_shards_with_1024_file_descriptors(tmp_path):
    out = tmp_path / "root" / "many"
    build(write_jsonl(tmp_path / "a.jsonl", ["abc"]), out)
    record = unchecked_record(drop_checksums(out))
    manifest = json.loads(record.read_text())
    [shard] = shards = manifest["sources"]["default"]["splits"]["train"]
    shards.clear()
    for number in range(20_000):
        np.full(4, number, "<u2").tofile(out / f"t{number}")
        tokens = {"path": f"t{number}", "size": 8, "sha256": f"{number:064}"}
        shards.append(shard | {"files": shard["files"] | {"tokens": tokens}})
    manifest["builds"][0]["ends"]["default"]["train"] = {"shards": 20_000, "tokens": 80_000}
    record.write_text(json.dumps(manifest))

    with Service("serve", out.parent) as server:
        if not hasattr(resource, "prlimit"):
            pytest.skip("needs prlimit")
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (1024, 1024))
        with Loader(
            "many", server=server.address, seq_len=4, global_batch_size=5000, device="numpy"
        ) as loader:
            batches = list(loader)
    assert sorted(i for batch in batches for i in batch.row_ids) == list(range(20_000))
    assert all((batch["input_ids"] == batch.row_ids[:, None]).all() for batch in batches)


def test_hints_are_given_while_the_disk_is_read_and_not_once_it_is_warm(mix, monkeypatch):
    from tokenreel.store.array import TokenArray
    from tokenreel.stream.read import readahead

    def hinted_rows(disk_activity):
        spans, announce = [], TokenArray.announce
        with monkeypatch.context() as patch:
            patch.setattr(readahead, "disk_activity", disk_activity)
            patch.setattr(
                TokenArray, "announce", lambda a, *s: (spans.extend(s[0]), announce(a, *s))
            )
            list(Loader(mix, **BIG, max_steps=20).forever())
        return len(spans)

    assert hinted_rows(lambda: 0) == 4096
    assert hinted_rows(iter(range(10**6)).__next__) == 4096
    assert hinted_rows(iter(range(0, 10**7, 1000)).__next__) == 20 * 4096
