"""This release against a later one, played by fields and features that it does not know."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from tests.support import plainly
from tokenreel import Loader, MismatchError
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import DataServiceStub
from tokenreel.wire.channel import connect

BASE = {"seq_len": 16, "global_batch_size": 4}
METHODS = list(pb.DESCRIPTOR.services_by_name["DataService"].methods)
FIELD_99 = b"\x98\x06\x01"
FIELD_2000 = b"\x80\x7d\x01"


def refusal(server, method, request, metadata=()):
    with connect(server) as channel, pytest.raises(grpc.RpcError) as error:
        list(channel.unary_stream(path_of(method))(request.SerializeToString(), metadata=metadata))
    assert error.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    return error.value.details()


def path_of(method):
    return f"/{method.containing_service.full_name}/{method.name}"


@pytest.fixture(scope="module")
def plan(server):
    with connect(server) as channel:
        stub = DataServiceStub(channel)
        settings = pb.Settings(**BASE, schedule=[{"step": 9, "global_batch_size": 8}])
        quarantine = [{"source": "code", "number": 1}]
        request = pb.AmendPlanRequest(dataset="mix", settings=settings, quarantine=quarantine)
        return stub.AmendPlan(request).plan


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type and not hasattr(value, "keys"):
            for part in value if hasattr(value, "add") else [value]:
                yield from messages_in(part)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_a_server_refuses_an_unknown_field_at_any_depth_of_any_request(server, plan, method):
    kind, names = GetMessageClass(method.input_type), method.input_type.fields_by_name
    bases = [{key: value} for key, value in (("plan", plan), ("settings", plan.settings))]
    bases = bases if "dataset" in names and method.name != "ReportProgress" else []  # as bytes
    for basis in [basis for basis in bases if basis.keys() <= set(names)] or [{}]:
        fields = basis | {"dataset": "mix"} if "dataset" in names else {}
        if "stream" in names:
            fields = {"stream": {"dataset": "mix", "cursor": {"seed": 1}}}
        for place in range(len(list(messages_in(kind(**fields))))):
            request = kind(**fields)
            part = list(messages_in(request))[place]
            part.MergeFromString(FIELD_99)
            said = refusal(server, method, request)
            assert f"{part.DESCRIPTOR.name} has field 99" in said
            assert "upgrade the server" in said


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_a_server_names_the_feature_that_it_lacks(server, method):
    request = GetMessageClass(method.input_type).FromString(FIELD_99)
    said = refusal(server, method, request, [("tokenreel-needs", "time_travel")])
    assert "needs time_travel" in said
    assert "upgrade the server" in said


@contextlib.contextmanager
def later_server(server, rpc, change=lambda reply: None, metadata=(), hint=b""):
    """A real server behind a proxy that alters the replies of one call, and adds to requests."""

    class Proxy(grpc.GenericRpcHandler):
        def service(self, details):
            [method] = (m for m in METHODS if path_of(m) == details.method)
            kind = GetMessageClass(method.output_type)

            def forward(requests, context):
                context.send_initial_metadata(metadata if method.name == rpc else ())
                call = channel.stream_stream(details.method)(sent + hint for sent in requests)
                context.add_callback(call.cancel)
                with contextlib.suppress(grpc.RpcError):
                    for reply in map(kind.FromString, call):
                        if method.name == rpc:
                            change(reply)
                        yield reply.SerializeToString()

            return grpc.stream_stream_rpc_method_handler(forward)

    with connect(server) as channel:
        proxy = grpc.server(ThreadPoolExecutor(4), [Proxy()])
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            proxy.stop(0)


def use(address):
    with Loader("mix", server=address, **BASE, max_steps=5, timeout=20) as loader:
        loader.amend(weights={"code": 1})
        return plainly(loader), list(loader.row_ids()), loader.explain(0)


@pytest.mark.parametrize(
    ("rpc", "part"),
    [
        ("PullBatches", lambda reply: reply),
        ("ResolvePlan", lambda reply: reply.plan),
        ("ResolvePlan", lambda reply: reply.plan.settings),
        ("ResolvePlan", lambda reply: reply.plan.pins[0]),
        ("AmendPlan", lambda reply: reply.plan.phases[0]),
    ],
)
def test_a_client_refuses_an_unknown_column_or_part_of_a_plan_but_not_a_hint(server, rpc, part):
    with (
        later_server(server, rpc, lambda reply: part(reply).MergeFromString(FIELD_99)) as address,
        pytest.raises(MismatchError, match=r"has field 99.*upgrade the client"),
    ):
        use(address)
    hinting = {"change": lambda reply: part(reply).MergeFromString(FIELD_2000), "hint": FIELD_2000}
    with later_server(server, rpc, **hinting) as address:
        assert use(address) == use(server)


@pytest.mark.parametrize("rpc", ["ResolvePlan", "PullBatches", "ListRows", "ExplainStep"])
def test_a_client_names_the_feature_that_it_lacks(server, rpc):
    with (
        later_server(server, rpc, metadata=[("tokenreel-needs", "time_travel")]) as address,
        pytest.raises(MismatchError, match=r"needs time_travel.*upgrade the client"),
    ):
        use(address)


def test_a_loader_passes_over_a_replica_that_it_cannot_read(server, caplog):
    with later_server(server, "PullBatches", lambda r: r.MergeFromString(FIELD_99)) as address:
        assert use([address, server]) == use(server)
    assert f"passing over {address}" in caplog.text


@pytest.mark.parametrize("rpc", ["DescribeDataset", "ExplainStep"])
def test_more_to_read_for_people_is_no_obstacle(server, rpc):
    with later_server(server, rpc, lambda reply: reply.MergeFromString(FIELD_99)) as address:
        assert use(address) == use(server)


def test_a_state_with_an_unknown_setting_or_format_is_refused_by_name(mix):
    state = Loader(mix, **BASE).state_dict()
    later = state | {"format": 2, "plan": state["plan"].replace('"crop"', '"time_travel":1,"crop"')}
    for newer, named in ((later, "`time_travel`"), (state | {"format": 3}, "format version 3")):
        with pytest.raises(MismatchError, match=f"has {named}.*Upgrade tokenreel"):
            Loader(mix, state=newer)
