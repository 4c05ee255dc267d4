import shutil

import grpc
import pytest
from google.protobuf.json_format import ParseDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support import Service, build, run, write_jsonl
from tokenreel import Loader, Settings
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import DataServiceStub
from tokenreel.wire.channel import connect

SETTINGS = {"seq_len": 12, "global_batch_size": 2}
REQUEST = {"dataset": "mix", "settings": SETTINGS}


@pytest.fixture
def stub(server):
    with connect(server) as channel:
        yield DataServiceStub(channel)


def get_batch(stub, **fields):
    return stub.GetBatch(ParseDict(REQUEST | fields, pb.GetBatchRequest()))


def test_health_reflection_list_and_describe(server, stub):
    with connect(server) as channel:
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        )
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert "tokenreel.v1.DataService" in reflected.get_services()
        assert (
            reflected.FindFileContainingSymbol("tokenreel.v1.DataService").package == "tokenreel.v1"
        )
    assert stub.ListDatasets(pb.ListDatasetsRequest()).datasets == ["mix"]
    dataset = stub.DescribeDataset(pb.DescribeDatasetRequest(dataset="mix")).info
    assert sum(split.documents for split in dataset.sources["prose"].splits.values()) == 60


def test_the_wire_has_every_setting():
    assert [field.name for field in pb.Settings.DESCRIPTOR.fields] == list(
        Settings.__struct_fields__
    )


def test_get_batch_walks_the_same_stream_as_a_loader(stub, mix):
    reply = get_batch(stub, decode=True, settings=SETTINGS | {"seed": 5})
    for batch in Loader(mix, **SETTINGS, seed=5, max_steps=5):
        assert (reply.step, reply.cursor.seed, reply.cursor.offset) == (
            batch.step,
            5,
            batch.cursor.offset,
        )
        assert [list(row.tokens) for row in reply.rows] == batch["input_ids"].tolist()
        assert [(row.source, row.row_id) for row in reply.rows] == list(
            zip(batch.sources, batch.row_ids, strict=True)
        )
        for row in reply.rows:
            data = b"".join(b"<|endoftext|>" if t == 256 else bytes([t]) for t in row.tokens)
            assert row.text == data.decode(errors="replace")
        reply = get_batch(stub, decode=True, cursor={"seed": 5, "offset": reply.next_cursor.offset})


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"dataset": "mixx"}, "NOT_FOUND", "Did you mean 'mix'"),
        ({"dataset": ""}, "INVALID_ARGUMENT", "Choose from: mix"),
        ({"dataset": "../root/mix"}, "INVALID_ARGUMENT", "cannot name a dataset"),
        ({"dataset": "語" * 20_000}, "INVALID_ARGUMENT", "語"),
        ({"settings": {"global_batch_size": 2}}, "INVALID_ARGUMENT", "missing `seq_len`"),
        ({"settings": SETTINGS | {"shuffle": "ful"}}, "INVALID_ARGUMENT", "Did you mean 'full'"),
        ({"settings": SETTINGS | {"seq_len": 2**63}}, "INVALID_ARGUMENT", "seq_len"),
        ({"settings": SETTINGS | {"seq_len": 2**20}}, "INVALID_ARGUMENT", "StreamBatches"),
        ({"settings": SETTINGS | {"sources": {"a": "/tmp:x"}}}, "INVALID_ARGUMENT", "cannot name"),
        ({"settings": SETTINGS | {"split": "test"}}, "NOT_FOUND", "--test"),
        (
            {"settings": SETTINGS | {"seed": 1}, "cursor": {"offset": 2}},
            "INVALID_ARGUMENT",
            "agree",
        ),
        ({"cursor": {"offset": 1}}, "INVALID_ARGUMENT", "offset 2"),
        ({"cursor": {"epoch": 2**64 - 1}}, "INVALID_ARGUMENT", "past the end"),
        ({"rank": 1}, "INVALID_ARGUMENT", "does not exist"),
    ],
    ids=range(14),
)
def test_wrong_requests_get_a_status_and_a_fix(stub, fields, code, message):
    with pytest.raises(grpc.RpcError) as error:
        get_batch(stub, **fields)
    assert error.value.code().name == code
    assert message in error.value.details()


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda plan: plan.Clear(), "INVALID_ARGUMENT"),
        (lambda plan: plan.phases[0].weights.pop(), "INVALID_ARGUMENT"),
        (lambda plan: setattr(plan.pins[0], "rows", 10**6), "FAILED_PRECONDITION"),
        (lambda plan: setattr(plan.pins[0], "shards", 10**6), "FAILED_PRECONDITION"),
        (lambda plan: setattr(plan.pins[0], "digest", "other"), "FAILED_PRECONDITION"),
    ],
)
def test_a_plan_is_checked_before_it_is_streamed(stub, change, code):
    plan = stub.ResolvePlan(ParseDict(REQUEST, pb.ResolvePlanRequest())).plan
    change(plan)
    with pytest.raises(grpc.RpcError) as error:
        next(stub.StreamBatches(pb.StreamBatchesRequest(dataset="mix", plan=plan)))
    assert error.value.code().name == code


def test_it_sees_new_rebuilt_and_damaged_datasets_but_none_outside_its_root(tmp_path, mix):
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "mix").symlink_to(mix)
    out, first = (
        tmp_path / "root" / "new",
        {"seq_len": 1, "global_batch_size": 1, "shuffle": "none"},
    )
    with Service("serve", out.parent) as server, connect(server.address) as channel:
        stub = DataServiceStub(channel)
        for text in "ab":
            shutil.rmtree(out, ignore_errors=True)
            build(write_jsonl(tmp_path / "a.jsonl", [text]), out)
            assert get_batch(stub, dataset="new", settings=first, decode=True).rows[0].text == text
        shutil.copytree(out, out.with_name("cut"))
        shard = next(out.with_name("cut").glob("shards/*/*.tokens"))
        shard.write_bytes(b"")
        for name, code, message in (
            ("cut", "DATA_LOSS", shard.name),
            ("mix", "NOT_FOUND", "cut, new"),
        ):
            with pytest.raises(grpc.RpcError) as error:
                get_batch(stub, dataset=name)
            assert error.value.code().name == code
            assert message in error.value.details()


def test_a_taken_port_or_a_wrong_root_is_an_error(root, server):
    for address in (server, server.replace("127.0.0.1", "localhost")):
        assert "it is taken" in run("serve", root, "--listen", address, ok=False).stderr
    assert "HOST:PORT" in run("serve", root, "--listen", "50051", ok=False).stderr
    assert "Serve the folder above it" in run("serve", root / "mix", ok=False).stderr
