"""Whatever a request, a manifest or an index holds, the answer is a result or a clean error."""

import contextlib
import functools
import hashlib
import json
import shutil

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.json_format import ParseDict
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenreel
from tests.support import (
    EOS,
    Service,
    build,
    make_texts,
    plainly,
    unchecked_record,
    write_jsonl,
)
from tokenreel import Loader, TokenreelError
from tokenreel.store.verify import verify
from tokenreel.v1 import builder_pb2 as builder_pb
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.builder_pb2_grpc import BuilderServiceStub
from tokenreel.v1.data_pb2_grpc import DataServiceStub
from tokenreel.wire.channel import connect

WORDS = [
    "",
    "mix",
    "code",
    "mix:tiny",
    ":",
    "..",
    "a\0b",
    "語" * 999,
    "validation",
    "documents",
    "bestfit",
    "drop",
    "stop",
    "block",
]
NUMBERS = [0, 1, 2, 7, 2**31, 2**32 - 1, 2**48, 2**63, 2**64 - 1]
FLOATS = [0.0, 1.0, -1.0, 1e-320, 1e308, float("inf"), float("nan")]
ODD = [None, True, -1, *NUMBERS, 2**70, 0.5, *WORDS[:7], [], [[]], {}, {"a": None}]


def mutate(draw, message):
    """Set one field, at any depth, to an awkward value of its type."""
    field = draw(st.sampled_from(list(message.DESCRIPTOR.fields)))
    value = getattr(message, field.name)

    def scalar(of):
        pools = {
            FieldDescriptor.CPPTYPE_STRING: WORDS,
            FieldDescriptor.CPPTYPE_BOOL: [True],
            FieldDescriptor.CPPTYPE_DOUBLE: FLOATS,
            FieldDescriptor.CPPTYPE_UINT32: NUMBERS[:6],
        }
        drawn = draw(st.sampled_from(pools.get(of.cpp_type, NUMBERS)))
        return drawn.encode() if of.type == FieldDescriptor.TYPE_BYTES else drawn

    if hasattr(value, "keys"):
        value[draw(st.sampled_from(WORDS))] = scalar(field.message_type.fields_by_name["value"])
    elif hasattr(value, "add"):
        mutate(draw, value[0] if value and draw(st.booleans()) else value.add())
    elif field.message_type:
        mutate(draw, value)
    elif hasattr(value, "append"):
        value[:1] = [scalar(field)]
    else:
        setattr(message, field.name, scalar(field))


def answers_cleanly(stub, method, request):
    try:
        reply = getattr(stub, method.name)(
            iter([request]) if method.client_streaming else request, timeout=60
        )
        if method.server_streaming:
            next(reply, None)
            reply.cancel()
    except grpc.RpcError as error:
        named = dict(error.trailing_metadata()).get("tokenreel-error")
        return named not in (None, "TokenreelError") or pytest.fail(f"{error.details()}\n{request}")
    return True


@pytest.fixture(scope="module")
def stub(server):
    with connect(server) as channel:
        yield DataServiceStub(channel)


@settings(max_examples=700)
@given(data=st.data())
def test_data_requests(stub, data):
    methods = [
        m for m in pb.DESCRIPTOR.services_by_name["DataService"].methods if m.input_type.fields
    ]
    method = data.draw(st.sampled_from(methods + methods[2:]))
    valid = {"dataset": "mix", "settings": {"seq_len": 8, "global_batch_size": 2}}
    request = ParseDict(valid, GetMessageClass(method.input_type)(), ignore_unknown_fields=True)
    new_run = ParseDict(valid, pb.ResolvePlanRequest())
    if method.client_streaming:
        plan = stub.ResolvePlan(new_run).plan
        sha256 = hashlib.sha256(plan.SerializeToString(deterministic=True)).digest()
        stub.ResolvePlan(pb.ResolvePlanRequest(dataset="mix", plan=plan))
        request = pb.PullBatchesRequest(stream={"dataset": "mix"}, plan_sha256=sha256)
    elif method.name == "ReportProgress":
        plan = stub.ResolvePlan(new_run).plan.SerializeToString()
        request = pb.ReportProgressRequest(run="a", split="train", world_size=1, plan=plan)
    elif hasattr(request, "plan") and (method.server_streaming or data.draw(st.booleans())):
        request.plan.CopyFrom(stub.ResolvePlan(new_run).plan)
    inner = [getattr(request, f.name) for f, _ in request.ListFields() if f.message_type]
    for _ in range(data.draw(st.integers(1, 3))):
        mutate(data.draw, data.draw(st.sampled_from([request, *inner, *inner])))
    assert answers_cleanly(stub, method, request)
    if method.name == "ReportProgress":
        stub.ListRuns(pb.ListRunsRequest())


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"seq_len": 2**24 + 1}, "16777216"),
        ({"global_batch_size": 2**20 + 1}, "1048576"),
        ({"weights": {str(i): 1 for i in range(10_001)}}, "10,000"),
        ({"schedule": [{}] * 1000}, "1,000"),
    ],
    ids=["length", "rows", "sources", "phases"],
)
def test_limits_are_stated(stub, fields, limit):
    asked = pb.Settings(**{"seq_len": 8, "global_batch_size": 2} | fields)
    with pytest.raises(grpc.RpcError) as error:
        stub.ResolvePlan(pb.ResolvePlanRequest(dataset="mix", settings=asked))
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert limit in error.value.details()


def mutate_json(draw, value):
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = draw(st.sampled_from(keys))
    if value[key] and isinstance(value[key], dict | list) and draw(st.integers(0, 5)):
        mutate_json(draw, value[key])
    elif draw(st.integers(0, 5)):
        value[key] = draw(st.sampled_from(ODD))
    else:
        del value[key]


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    top = tmp_path_factory.mktemp("malformed")
    with (
        Service("builder", top / "root", "--allow", top / "in") as service,
        connect(service.address) as channel,
    ):
        yield BuilderServiceStub(channel)


@settings(max_examples=300)
@given(data=st.data())
def test_builder_requests(builder, data):
    methods = builder_pb.DESCRIPTOR.services_by_name["BuilderService"].methods
    method = data.draw(
        st.sampled_from([m for m in methods if m.input_type.fields] + [methods[0]] * 6)
    )
    source = {"inputs": ["a.jsonl"], "weight": 1, "encoding": "utf-8", "fim": {"rate": 1}}
    recipe = {
        "tokenizer": "bytes",
        "tokens": 9,
        "validation": {"fraction": 0.1},
        "sources": {"a": source},
    }
    mutate_json(data.draw, recipe)
    valid = {"dataset": "out", "recipe": json.dumps(recipe)}
    request = ParseDict(valid, GetMessageClass(method.input_type)(), ignore_unknown_fields=True)
    if data.draw(st.booleans()):
        mutate(data.draw, request)
    assert answers_cleanly(builder, method, request)
    with contextlib.suppress(grpc.RpcError):
        *_, last = builder.WatchBuild(builder_pb.WatchBuildRequest(dataset="out"))
        assert issubclass(
            getattr(tokenreel, last.build.error_type or "BuildError", object), TokenreelError
        ), last


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    top = tmp_path_factory.mktemp("small")
    build(write_jsonl(top / "a.jsonl", make_texts(12)), top / "original", unit_bytes=256, weight=1)
    return top


RUNS = [
    {"layout": layout, "seq_len": 8, "global_batch_size": 999, "document_mask": True}
    for layout in ("packed", "documents", "bestfit")
]


def or_refused(work, *arguments, **options):
    try:
        return work(*arguments, **options)
    except TokenreelError:
        return None


def epoch_of(dataset, **options):
    with Loader(dataset, **options, device="numpy") as loader:
        return plainly(loader)


def documents_of(path):
    dataset = tokenreel.open_dataset(path)
    assert len(list(dataset.origins())) == dataset.info.sources["default"]["train"].documents
    return [document.tolist() for document in dataset.documents()]


@functools.cache
def originally(small):
    """For each of the runs: a state from before any damage, and its batches."""
    original = small / "original"
    return [(Loader(original, **run).state_dict(), epoch_of(original, **run)) for run in RUNS]


def use_in_every_way(small, change, other_data=False):
    """It is refused, or reads as it did. With `other_data`, it may be a sound but other dataset."""
    shutil.rmtree(small / "copy", ignore_errors=True)
    copy = shutil.copytree(small / "original", small / "copy")
    record = unchecked_record(copy)
    manifest = json.loads(record.read_text())
    change(copy, manifest)
    record.write_text(json.dumps(manifest))
    or_refused(verify, copy)
    documents = or_refused(documents_of, copy)
    assert other_data or documents in (None, documents_of(small / "original"))
    for run, (state, batches) in zip(RUNS, originally(small), strict=True):
        assert or_refused(epoch_of, copy, state=state) in (None, batches)
        # The default of `pad_id` is the manifest's `eos_id`, which nothing but `verify` checks.
        anew = or_refused(epoch_of, copy, **run, pad_id=EOS)
        assert other_data or anew in (None, batches)


@settings(max_examples=400)
@given(data=st.data())
def test_manifests(small, data):
    use_in_every_way(small, lambda _, manifest: mutate_json(data.draw, manifest))


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("part", ["a shard", "the count of shards"])
def test_a_manifest_that_has_lost_a_shard(small, place, part):
    def change(_, manifest):
        if part == "a shard":
            del manifest["sources"]["default"]["splits"]["train"][place]
        else:
            manifest["builds"][0]["ends"]["default"]["train"]["shards"] = place

    use_in_every_way(small, change)


@settings(max_examples=100)
@given(
    place=st.integers(0, 9),
    end=st.integers(-3, 300) | st.sampled_from([-(2**63), 2**63 - 1]),
    rehash=st.booleans(),
)
def test_document_ends(small, place, end, rehash):
    def change(copy, manifest):
        file = manifest["sources"]["default"]["splits"]["train"][0]["files"]["ends"]
        ends = np.fromfile(copy / file["path"], "<i8")
        ends[place % len(ends)] = end
        ends.tofile(copy / file["path"])
        file["sha256"] = hashlib.sha256(ends).hexdigest() if rehash else file["sha256"]

    use_in_every_way(small, change, other_data=rehash)


def test_bytes_that_are_no_request(server):
    with connect(server) as channel, pytest.raises(grpc.RpcError) as error:
        channel.unary_unary("/tokenreel.v1.DataService/GetBatch")(b"\xff\xff")
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
