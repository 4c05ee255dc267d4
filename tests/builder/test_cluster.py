"""Builds on a real Dask scheduler, with workers in their own processes."""

import contextlib
import gzip
import os
import subprocess
import sys

import pytest

import tokenreel
from tests.buckets import Proxy
from tests.support import (
    Process,
    Service,
    build,
    content,
    free_port,
    jsonl,
    make_texts,
    run,
    tokens_in,
    wait_until,
    write_jsonl,
)

_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
_LOOPBACK = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"


@contextlib.contextmanager
def cluster(workers, **options):
    from distributed import Client

    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:

        def start(role, *flags, **more):
            command = sys.executable, "-m", f"distributed.cli.dask_{role}", *flags, *_LOOPBACK
            return stack.enter_context(Process(*command, **_QUIET, **more))

        start("scheduler", "--port", port)
        flags = address, "--nthreads", 1, "--no-nanny"
        started = [start("worker", *flags, **options) for _ in range(workers)]
        with Client(address, timeout=60) as client:
            client.wait_for_workers(workers, timeout=60)
        yield address, started


def test_indexes_and_searches_are_done_on_the_workers(mix, tmp_path):
    from distributed import Client, get_task_stream

    shared = os.environ | {"TOKENREEL_CACHE": str(tmp_path / "shared")}
    command = "plan", mix, "--seq-len=16", "--global-batch-size=4", "--layout=bestfit"
    with cluster(1) as (address, _), Client(address) as client:
        with get_task_stream(client) as tasks:
            said = run(*command, "--prepare", "--scheduler", address, env=shared).stdout
        assert tasks.data
        search = "search", mix, "of the", "--json"
        with get_task_stream(client) as tasks:
            found = run(*search, "--scheduler", address).stdout
        assert tasks.data
        assert found == run(*search).stdout != "[]\n"
        assert "Give both" in run(*command, "--scheduler", address, ok=False).stderr
    shards = len(list(mix.glob("shards/*/train*.ends")))
    assert said == f"{shards} indexes are ready.\n"
    assert len(list(tmp_path.glob("shared/indexes/*/*/*.index"))) == shards


def test_a_worker_killed_halfway_changes_nothing(s3, tmp_path):
    texts = make_texts(6000)
    write_jsonl(tmp_path / "in" / "a.jsonl", texts[:4000])
    (tmp_path / "in" / "b.jsonl.gz").write_bytes(gzip.compress(jsonl(texts[4000:])))
    options = {"tokenizer": "bytes", "unit_bytes": 2048, "validation": 0.1, "tokens": 180_000}
    expected = build(tmp_path / "in", tmp_path / "local", **options).info
    with cluster(2) as (address, workers):
        options |= {"scheduler": address}
        job = tokenreel.build(tmp_path / "in", out=tmp_path / "shared", background=True, **options)
        wait_until(lambda: tokens_in(tmp_path / "shared") > expected.tokens / 3)
        workers[0].kill()
        assert not job.done()
        assert job.wait(120).info == expected
        assert content(tmp_path / "shared") == content(tmp_path / "local")

        # The driver is shown an address at which shards are refused, so only workers can send them.
        with Proxy(s3.upstream) as narrow:
            narrow.fault = lambda method, path: ".tokens" in path and "refuse"
            variables = os.environ | {"AWS_ENDPOINT_URL": narrow.url}
            flags = "--allow", tmp_path, "--scheduler", address
            recipe = {**options, "sources": {"default": {"inputs": str(tmp_path / "in")}}}
            del recipe["scheduler"]
            (tmp_path / "r.yaml").write_text(str(recipe))
            with Service("builder", s3.top, *flags, env=variables) as builder:
                run(
                    "build",
                    "--recipe",
                    tmp_path / "r.yaml",
                    "--out=d",
                    "--builder",
                    builder.address,
                )
            narrow.shutdown()
    run("pull", f"{s3.top}/d", tmp_path / "pulled")
    assert content(tmp_path / "pulled") == content(tmp_path / "local")


def test_a_worker_with_another_tokenizer_library_is_refused(tmp_path):
    (tmp_path / "tokenizers.py").write_text("__version__ = '0.1.2'")
    corpus = write_jsonl(tmp_path / "a.jsonl", make_texts(10))
    with (
        cluster(1, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as (address, _),
        pytest.raises(tokenreel.MismatchError, match=r"worker tcp.*'tokenizers': '0\.1\.2'"),
    ):
        tokenreel.build(corpus, out=tmp_path / "data", tokenizer="bytes", scheduler=address)
    assert not (tmp_path / "data").exists()
