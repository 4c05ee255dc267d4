"""What a rank is sent ahead, and what a server does when it is short of memory or files."""

import contextlib
import hashlib
import json
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.linked import linked_dataset, write_shard
from tests.support import Service, marks, wait_until
from tokenreel import Loader, UsageError
from tokenreel.stream.plan.state import read_state
from tokenreel.trainer.backends.client import Client
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import DataServiceStub
from tokenreel.wire.channel import connect
from tokenreel.wire.messages import plan_message

ONE_ROW = {"seq_len": 8192, "global_batch_size": 1024, "rank": 7, "world_size": 1024}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    top = tmp_path_factory.mktemp("wide")
    return linked_dataset(top / "root" / "wide", write_shard(top / "one", 2**21, 500), 2, 100)


@pytest.fixture(scope="module")
def address(wide):
    with Service("serve", wide.parent) as service:
        yield service.address


def steps_ahead(loader, address, least):
    """What the server has sent, once it has got at least that far ahead and then stopped."""
    seen = []

    def settled():
        time.sleep(0.1)
        streams = DataServiceStub(channel).ListStreams(pb.ListStreamsRequest()).streams
        if len(streams) == 1:
            seen.append(streams[0].step - loader.step)
        return len(seen) >= 3 and least <= seen[-3] == seen[-1]

    with connect(address) as channel:
        wait_until(settled)
    return seen[-1]


def test_a_rank_is_sent_little_until_it_has_consumed_much(address):
    with Loader("wide", server=address, **ONE_ROW, device="numpy") as loader:
        marks(loader.forever(), 1)
        assert steps_ahead(loader, address, least=2) <= 16
        marks(loader.forever(), 3000)
        assert steps_ahead(loader, address, least=257) <= 1024 + 2 * 128


@pytest.mark.parametrize("steps", [1, 100])
def test_prefetch_steps_overrides_that(wide, address, steps):
    expected = marks(Loader(wide, **ONE_ROW, device="numpy").forever(), 201)
    with Loader("wide", server=address, **ONE_ROW, device="numpy", prefetch_steps=steps) as loader:
        for first, stop in ((0, 1), (1, 201)):
            assert marks(loader.forever(), stop - first) == expected[first:stop]
            assert steps_ahead(loader, address, least=steps * 3 // 4 + 1) <= steps + steps // 8
    with pytest.raises(UsageError, match="prefetch_steps"):
        Loader(wide, **ONE_ROW, prefetch_steps=0)


def test_only_the_first_rank_sends_a_large_plan(wide, address, monkeypatch):
    loader = Loader(wide, **ONE_ROW, seed=5)
    loader.amend(quarantine=[("s0", number) for number in range(10_000)])
    plan = plan_message(read_state(loader.state_dict())[0])
    named = {"plan_sha256": hashlib.sha256(plan.SerializeToString(deterministic=True)).digest()}
    first = pb.PullBatchesRequest(stream={"dataset": "wide", "world_size": 1024}, **named)
    with connect(address) as channel:
        stub = DataServiceStub(channel)
        unknown = pb.PullBatchesRequest(stream=first.stream, plan_sha256=b"unknown")
        replies = stub.PullBatches(iter([unknown, pb.PullBatchesRequest(plan=b"other")]))
        assert next(replies).send_plan
        with pytest.raises(grpc.RpcError, match="must have the `plan` that `plan_sha256` names"):
            next(replies)

        remote = Loader("wide", server=address, state=loader.state_dict(), rank=7, world_size=1024)
        with remote:
            assert next(iter(remote)).digest == next(iter(loader)).digest
        assert stub.ResolvePlan(pb.ResolvePlanRequest(dataset="wide", **named)).ByteSize() == 0
        [reply] = stub.PullBatches(iter([first]))
        assert list(reply.step_rows) == [1]
    sizes, call = [], Client.call

    def measured(client, rpc, timeout, **fields):
        sizes.append(fields["plan"].ByteSize() if "plan" in fields else 0)
        return call(client, rpc, timeout, **fields)

    monkeypatch.setattr(Client, "call", measured)
    Loader("wide", server=address, state=loader.state_dict(), rank=8, world_size=1024).close()
    assert set(sizes) == {0}


def test_clients_that_stop_reading_large_steps_do_not_hold_up_the_others(wide, address):
    settings = {"seq_len": 2**16, "global_batch_size": 200, "sources": ["s0"], "device": "numpy"}
    local = Loader(wide, **settings)
    request = pb.StreamBatchesRequest(
        dataset="wide", plan=plan_message(read_state(local.state_dict())[0])
    )
    with contextlib.ExitStack() as stack:
        for _ in range(5):  # as many steps of 50 MiB as the budget has room for
            paused = DataServiceStub(stack.enter_context(connect(address))).StreamBatches(request)
            stack.callback(paused.cancel)
            next(reply for reply in paused if not reply.waiting)
        with Loader("wide", server=address, **settings, max_steps=1, timeout=60) as loader:
            assert marks(loader, 1) == marks(local, 1)


@on_linux
def test_a_server_raises_its_limit_on_open_files_and_is_busy_when_that_is_reached(wide, tmp_path):
    expected = marks(Loader(wide, **ONE_ROW, device="numpy").forever(), 50)
    lowered = "sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh"
    with (
        (tmp_path / "log").open("w") as log,
        Service("serve", wide.parent, inside=lowered, stderr=log) as server,
        Loader("wide", server=server.address, **ONE_ROW, device="numpy") as loader,
        ThreadPoolExecutor(1) as thread,
    ):
        soft, hard = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
        assert soft == hard > 256
        seen = marks(loader.forever(), 1)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, hard))
        rest = thread.submit(marks, loader.forever(), 49)
        wait_until(lambda: "RESOURCE_EXHAUSTED" in (tmp_path / "log").read_text())
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (hard, hard))
        assert seen + rest.result() == expected
    events = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert {event["code"] for event in events if "code" in event} == {"RESOURCE_EXHAUSTED"}


@on_linux
@pytest.mark.parametrize(
    "settings",
    [
        {"seq_len": 2**16, "global_batch_size": 2**10},
        {"seq_len": 2, "global_batch_size": 2**20, "layout": "bestfit"},
    ],
    ids=["most tokens", "most rows"],
)
def test_four_streams_of_the_largest_steps_take_turns_in_2_gb(wide, settings):
    def first_step(seed):
        plan = plan_message(read_state(Loader(wide, **settings, seed=seed).state_dict())[0])
        request = pb.StreamBatchesRequest(dataset="wide", plan=plan, max_steps=1)
        with connect(server.address) as channel:
            replies = DataServiceStub(channel).StreamBatches(request)
            return [rows for reply in replies for rows in reply.step_rows]

    settings = settings | {"sources": ["s0"], "device": "numpy"}
    with Service("serve", wide.parent) as server, ThreadPoolExecutor(4) as threads:
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
        assert list(threads.map(first_step, range(4))) == [[settings["global_batch_size"]]] * 4
