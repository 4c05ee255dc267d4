"""Replicas that hang, work slowly, come back, or stand behind a proxy."""

import collections
import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support import (
    SMALL,
    Process,
    Service,
    build,
    free_port,
    make_texts,
    marks,
    metric,
    wait_until,
    write_jsonl,
)
from tokenreel import DataError, Loader, UnavailableError
from tokenreel.store.ranges.local import release_files
from tokenreel.trainer.backends import lookout
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import DataServiceStub
from tokenreel.wire import replicas
from tokenreel.wire.channel import connect
from tokenreel.wire.placement import preferred

QUIET = {"stderr": subprocess.DEVNULL}


@contextlib.contextmanager
def hanging(path):
    """Opening a FIFO blocks, as a call to a dead disk does. At the end, the file is back."""
    kept, pipe = path.with_suffix(".kept"), path.with_suffix(".pipe")
    os.mkfifo(pipe)
    path.rename(kept)
    os.link(pipe, path)
    try:
        yield
    finally:
        kept.rename(path)
        os.close(os.open(pipe, os.O_RDWR))


def serving(address):
    with connect(address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        return check(health_pb2.HealthCheckRequest(), timeout=30).status == 1


def ranks_on(address):
    with connect(address) as channel:
        return [
            s.rank for s in DataServiceStub(channel).ListStreams(pb.ListStreamsRequest()).streams
        ]


def test_a_replica_with_a_hung_disk_is_left_and_named_and_serves_the_rest(
    root, mix, tmp_path, caplog
):
    for name in ("mix", "other"):
        shutil.copytree(mix, tmp_path / name)
    shard = min(tmp_path.glob("mix/shards/prose/train-*.tokens"))
    expected = marks(Loader(mix, **SMALL).forever(), 5)
    with (
        Service("serve", tmp_path, "--http", "127.0.0.1:0", **QUIET) as hung,
        Service("serve", root, **QUIET) as good,
        contextlib.ExitStack() as stack,
    ):
        options = SMALL | {"server": [hung.address, good.address], "timeout": 20}
        loaders = [stack.enter_context(Loader("mix", **options)) for _ in range(80)]
        stack.enter_context(hanging(shard))
        with ThreadPoolExecutor(len(loaders)) as threads:
            seen = threads.map(lambda loader: marks(loader.forever(), 5), loaders)
            wait_until(lambda: len(ranks_on(hung.address)) == 80)
            with Loader("other", **SMALL, server=hung.address, timeout=60) as other:
                assert marks(other.forever(), 5) == expected
            assert list(seen) == [expected] * 80
        assert f"{hung.address} cannot serve: reading {shard} has made no progress" in caplog.text
        wait_until(lambda: not serving(hung.address))
        assert metric(hung.http, "tokenreel_stuck_reads") > 0
        with Loader("mix", **options) as restarted:
            assert marks(restarted.forever(), 5) == expected
        hung.terminate()
        assert hung.wait(30) == 0


def test_a_lone_server_recovers_with_its_disk_and_all_its_workers_show_it(mix, tmp_path):
    shutil.copytree(mix, tmp_path / "mix")
    with Service("serve", tmp_path, "--workers", 2, **QUIET) as server:
        with hanging(next(tmp_path.glob("mix/manifest/*.json"))):
            with pytest.raises(UnavailableError, match=r"\.json has made no progress"):
                Loader("mix", **SMALL, server=server.address, timeout=13)
            wait_until(lambda: not any(serving(server.address) for _ in range(10)))
        wait_until(lambda: all(serving(server.address) for _ in range(10)))
        with Loader("mix", **SMALL, server=server.address) as loader:
            assert marks(loader, 2) == marks(Loader(mix, **SMALL), 2)


def test_an_embedded_loader_names_the_file_that_hangs(mix, tmp_path):
    copy = shutil.copytree(mix, tmp_path / "mix")
    [record] = copy.glob("manifest/*.json")
    with hanging(record), pytest.raises(UnavailableError, match=f"reading {record} has made no"):
        Loader(copy, **SMALL, timeout=1)
    shard = min(copy.glob("shards/prose/train-*.tokens"))
    with Loader(copy, **SMALL, timeout=1) as loader:
        with hanging(shard), pytest.raises(UnavailableError, match=f"reading {shard} has made no"):
            marks(loader.forever(), 5)
        release_files()
        loader.seek(step=0)
        assert marks(loader.forever(), 5) == marks(Loader(mix, **SMALL).forever(), 5)


def test_a_loader_carries_on_from_the_replica_that_has_a_good_copy(root, mix, tmp_path, caplog):
    shard = min(shutil.copytree(mix, tmp_path / "mix").glob("shards/prose/train-*.tokens"))
    shard.write_bytes(shard.read_bytes()[::-1])
    with Service("serve", tmp_path, **QUIET) as bad, Service("serve", root, **QUIET) as good:
        with Loader("mix", server=[bad.address, good.address], **SMALL) as loader:
            assert marks(loader.forever(), 9) == marks(Loader(mix, **SMALL).forever(), 9)
        with pytest.raises(DataError, match=shard.name):
            marks(Loader("mix", server=bad.address, **SMALL).forever(), 9)
    assert f"passing over {bad.address}: {shard} is damaged" in caplog.text


@contextlib.contextmanager
def patched_server(root, patch, listen="127.0.0.1:0", **options):
    """A real server, after a line of Python. Gives its address."""
    script = f"import time; from tokenreel.cli import main; {patch}; main()"
    command = sys.executable, "-c", script, "serve", root, "--listen", listen
    with Process(*command, stdout=subprocess.PIPE, **QUIET, **options) as server:
        yield server.stdout.readline().split()[-1]


@pytest.fixture
def impatient(monkeypatch):
    for module in (lookout, replicas):
        monkeypatch.setattr(module, "SILENCE_SECONDS", 4)


@pytest.mark.parametrize("call", ["sending.largest_step_bytes", "service.warning"])
def test_a_replica_that_hangs_where_it_cannot_see_is_left_too(
    root, mix, server, impatient, caplog, call
):
    patch = (
        f"from tokenreel.dataserver import sending, service; {call} = lambda *_: time.sleep(999)"
    )
    with (
        patched_server(root, patch) as silent,
        Loader("mix", server=[silent, server], **SMALL, timeout=60) as loader,
    ):
        assert marks(loader.forever(), 5) == marks(Loader(mix, **SMALL).forever(), 5)
    assert f"no answer from {silent} in 4 s" in caplog.text


@pytest.mark.parametrize("hindrance", ["contextlib.nullcontext()", "watch.working('deriving')"])
def test_a_rank_does_not_drift_back_to_a_replica_that_is_not_ready(
    root, mix, monkeypatch, hindrance
):
    monkeypatch.setattr(lookout, "_DRIFT_SECONDS", 0.2)
    patch = (
        "import contextlib; from tokenreel.store import watch; "
        "from tokenreel.dataserver import sending; "
        "sending.largest_step_bytes = lambda *_: "
        f"[(held := {hindrance}).__enter__(), time.sleep(999)]"
    )
    own = f"127.0.0.1:{free_port()}"
    with (
        Service("serve", root, **QUIET) as good,
        Loader("mix", server=[own, good.address], **SMALL, prefetch_steps=1, timeout=5) as loader,
    ):
        seen = marks(loader.forever(), 2)
        with patched_server(root, patch, listen=own):
            wait_until(lambda: ranks_on(own))
            time.sleep(1.5)
            seen += marks(loader.forever(), 8)
    assert seen == marks(Loader(mix, **SMALL).forever(), 10)


def test_a_replica_that_derives_indexes_says_so_and_is_waited_for(
    tmp_path, impatient, caplog, monkeypatch
):
    build(write_jsonl(tmp_path / "a.jsonl", make_texts(3000)), tmp_path / "root/data")
    options = SMALL | {"layout": "bestfit", "pad_id": 0}
    patch = (
        "from tokenreel.store.indexes import deriving; real = deriving._derive_together; "
        "deriving._derive_together = lambda missing: time.sleep(12) or real(missing)"
    )
    own_cache = os.environ | {"TOKENREEL_CACHE": str(tmp_path / "cache")}
    with (
        patched_server(tmp_path / "root", patch, env=own_cache) as slow,
        patched_server(tmp_path / "root", "pass") as quick,
    ):
        with pytest.raises(UnavailableError, match=f"{slow} is still deriving the indexes of 1 "):
            Loader("data", server=slow, **options, timeout=2)
        # Rank 1 has its saved plan checked by the quick one, and then streams from the other.
        share = options | {"rank": 1, "world_size": 2}
        with Loader(tmp_path / "root/data", **share) as local:
            state, expected = local.state_dict(), marks(local, 3)
        with Loader("data", server=[slow, quick], state=state, **share) as loader:
            monkeypatch.setattr(replicas, "preferred", lambda listed, rank: listed)
            assert marks(loader, 3) == expected
            assert (ranks_on(slow), ranks_on(quick)) == ([1], [])
    assert "waiting for the server, which is deriving the indexes" in caplog.text


def test_after_the_second_replica_freezes_the_first_is_asked_at_once(root, mix, monkeypatch):
    visited, visit = [], lookout.Lookout.visit
    monkeypatch.setattr(lookout, "_DRIFT_SECONDS", 999)
    monkeypatch.setattr(
        lookout.Lookout, "visit", lambda *given: visited.append(given[1].address) or visit(*given)
    )
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(Service("serve", root, **QUIET)) for _ in range(2))
        addresses = [first.address, second.address]
        loader = stack.enter_context(Loader("mix", server=addresses, **SMALL, prefetch_steps=2))
        seen = marks(loader.forever(), 5)
        first.kill()
        seen += marks(loader.forever(), 10)
        stack.enter_context(Service("serve", root, listen=first.address, **QUIET))
        second.send_signal(signal.SIGSTOP)
        seen += marks(loader.forever(), 10)
        assert visited == [*addresses, first.address]
    assert seen == marks(Loader(mix, **SMALL).forever(), 25)


@pytest.mark.parametrize("count", [2, 3, 4, 7])
def test_the_ranks_of_lost_replicas_spread_evenly_over_the_rest(count):
    for lost in itertools.chain.from_iterable(
        itertools.combinations(range(count), n) for n in (0, 1, 2)
    ):
        if left := set(range(count)) - set(lost):
            homes = (
                next(filter(left.__contains__, preferred(range(count), r))) for r in range(840)
            )
            assert list(collections.Counter(homes).values()) == [840 // len(left)] * len(left)


def test_ranks_drift_back_after_a_rolling_restart_even_if_they_are_paused(root, mix, monkeypatch):
    monkeypatch.setattr(lookout, "_DRIFT_SECONDS", 1)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Service("serve", root, **QUIET)) for _ in range(4)]
        addresses = [server.address for server in servers]
        shares = [SMALL | {"rank": rank, "world_size": 16} for rank in range(16)]
        loaders = [
            stack.enter_context(Loader("mix", server=addresses, **share, prefetch_steps=1))
            for share in shares
        ]
        seen = [[] for _ in loaders]

        def advance():
            for own, loader in zip(seen, loaders, strict=True):
                own += marks(loader.forever(), 4)

        advance()
        for server in servers:
            server.terminate()
            server.wait()
            advance()
            if server is servers[0]:
                assert sorted(len(ranks_on(address)) for address in addresses[1:]) == [5, 5, 6]
            stack.enter_context(Service("serve", root, listen=server.address, **QUIET))
        wait_until(lambda: all(r % 4 == i for i, a in enumerate(addresses) for r in ranks_on(a)))
        # A paused rank may have left for its second choice. It moves on once it reads again.
        evenly = [list(range(i, 16, 4)) for i in range(4)]
        wait_until(lambda: advance() or [sorted(ranks_on(a)) for a in addresses] == evenly)
    assert seen == [marks(Loader(mix, **share).forever(), len(seen[0])) for share in shares]


def test_an_unknown_status_that_is_not_the_servers_own_is_retried(root, mix):
    """What a proxy's HTTP 500, or a stream that was removed, looks like."""

    class Failing(grpc.GenericRpcHandler):
        def service(self, details):
            asked.set()
            return grpc.stream_stream_rpc_method_handler(
                lambda _, context: context.abort(grpc.StatusCode.UNKNOWN, "Stream removed")
            )

    asked, proxy = threading.Event(), grpc.server(ThreadPoolExecutor(2), [Failing()])
    address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
    proxy.start()
    with ThreadPoolExecutor(1) as thread:
        seen = thread.submit(lambda: marks(Loader("mix", server=address, **SMALL), 2))
        asked.wait()
        time.sleep(0.3)
        proxy.stop(0).wait()
        with Service("serve", root, listen=address):
            assert seen.result() == marks(Loader(mix, **SMALL), 2)


def test_a_proxy_from_the_environment_is_used_only_on_request(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "elsewhere.test")
        Loader("mix", server=server, **SMALL, timeout=30).close()
        monkeypatch.setenv("TOKENREEL_USE_PROXY", "1")
        with pytest.raises(UnavailableError):
            Loader("mix", server=server, **SMALL, timeout=0.5)
        assert proxy.accept()[0].recv(100).startswith(f"CONNECT {server}".encode())
