"""Calls to one data server."""

import contextlib
import hashlib
import itertools
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import grpc

from tokenreel.stream.plan.features import needed_by
from tokenreel.stream.plan.plan import Pin, Plan
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Portions, Request, Waiting
from tokenreel.trainer.backends.base import Stop
from tokenreel.trainer.ranks.find import run_name
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import DataServiceStub
from tokenreel.wire import messages
from tokenreel.wire.batches import asks_for_plan, decode_block
from tokenreel.wire.channel import safe_at_exit
from tokenreel.wire.replicas import Connection
from tokenreel.wire.status import is_answer, work_in
from tokenreel.wire.versions import Metadata, check_features, introduction, understood

_SERVICE = pb.DESCRIPTOR.services_by_name["DataService"].full_name
_SMALL_PLAN_BYTES = 2**14


class Serialized(NamedTuple):
    """A plan's bytes, which are the same on every rank."""

    data: bytes
    sha256: bytes

    @classmethod
    def of(cls, message: pb.Plan) -> "Serialized":
        data = message.SerializeToString(deterministic=True)
        return cls(data, hashlib.sha256(data).digest())


class SentPlan:
    """A plan as a message, which is slow to make if it is large.

    Streams send it with the pins that they have read from, so a server with other data refuses.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.message = messages.plan_message(plan)
        self.whole = Serialized.of(self.message)
        self.pins: Sequence[Pin] = ()  # of a growing plan, once a stream has told them

    @property
    def worth_naming(self) -> bool:
        """Whether to try its hash first, since thousands of ranks may be sending it."""
        return len(self.whole.data) > _SMALL_PLAN_BYTES

    def for_stream(self) -> Serialized:
        if not self.pins:
            return self.whole
        return Serialized.of(messages.with_pins(self.message, self.pins))


class Client:
    """The data service of one replica. A request is given as its fields, and what it `needs`.

    `on_work` is told why a reply is slow, if the server says.
    """

    def __init__(
        self, connection: Connection, on_work: Callable[[str], None] = lambda what: None
    ) -> None:
        self._on_work = on_work
        self.connection = connection
        self._stub = DataServiceStub(connection.channel)

    def call(self, rpc: str, timeout: float, needs: Set[str] = frozenset(), **fields: Any) -> Any:
        request = getattr(pb, f"{rpc}Request")(**fields)
        with self._refusing_old(needs):
            call = getattr(self._stub, rpc).future(request, timeout, self._metadata(needs))
            if what := work_in(call.initial_metadata()):
                self._on_work(what)
            reply = call.result()
        check_features(call.initial_metadata(), needs, "client")
        if hasattr(reply, "plan"):
            understood(reply.plan, "client")
        return reply

    def report(self, timeout: float, **fields: Any) -> pb.ReportProgressResponse:
        request = pb.ReportProgressRequest(**fields)
        reply: pb.ReportProgressResponse
        reply = self._stub.ReportProgress(request, timeout, self._metadata(frozenset()))
        return reply

    def check_plan(self, dataset: str, sent: SentPlan, timeout: float) -> str:
        """Have the server check a plan against its data. Gives any warning."""
        about: dict[str, Any] = {"needs": needed_by(sent.plan), "dataset": dataset}
        if sent.worth_naming:
            try:
                reply = self.call("ResolvePlan", timeout, plan_sha256=sent.whole.sha256, **about)
                if not reply.send_plan:
                    return str(reply.warning)
            except grpc.RpcError as error:  # release 0.1 finds no plan in that request
                if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
                    raise
        return str(self.call("ResolvePlan", timeout, plan=sent.message, **about).warning)

    def list_rows(self, needs: Set[str], **fields: Any) -> Iterator[pb.ListRowsResponse]:
        """It has begun, or been refused, by the time that this returns."""
        request = pb.ListRowsRequest(**fields)
        call = self._stub.ListRows(request, metadata=self._metadata(needs))
        return self._begun(safe_at_exit(call), needs)

    def stream(
        self, request: Request, sent: SentPlan, portions: Portions, stop: Stop
    ) -> Iterator[RowBlock | Waiting]:
        fields = pb.StreamBatchesRequest(
            dataset=request.dataset,
            cursor=messages.cursor_message(request.cursor),
            max_steps=request.max_steps,
            message_bytes=portions().size,
            run=run_name(request.share, request.dataset, request.plan),
            **request.share._asdict(),
        )
        for item in self._items(fields, sent.for_stream(), needed_by(request.plan), portions, stop):
            if isinstance(item, RowBlock):
                sent.pins = item.pins or sent.pins
                yield item._replace(pins=sent.pins)  # a stream that was dropped may have told
            else:
                yield item

    def _items(
        self,
        fields: pb.StreamBatchesRequest,
        plan: Serialized,
        needs: Set[str],
        portions: Portions,
        stop: Stop,
    ) -> Iterator[RowBlock | Waiting]:
        requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

        def ask(**asked: Any) -> None:
            requests.put(pb.PullBatchesRequest(**asked).SerializeToString())

        channel: Any = self.connection.channel
        pull = channel.stream_stream(f"/{_SERVICE}/PullBatches")
        try:
            ask(stream=fields, plan_sha256=plan.sha256)
            under_way = 1
            with self._replies(pull, iter(requests.get, None), needs, stop) as replies:
                for number, reply in enumerate(replies):
                    if number == 0 and asks_for_plan(reply):
                        ask(plan=plan.data)
                        continue
                    item = decode_block(reply)
                    yield item
                    if isinstance(item, RowBlock):
                        under_way -= 1
                        portion = portions()
                        while under_way < portion.under_way:
                            ask(steps=portion.steps)
                            under_way += 1
            return
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
        finally:
            requests.put(None)
        # Release 0.1 sends without being asked.
        fields.plan.MergeFromString(plan.data)
        push = channel.unary_stream(f"/{_SERVICE}/StreamBatches")
        with self._replies(push, fields.SerializeToString(), needs, stop) as replies:
            yield from map(decode_block, replies)

    @contextlib.contextmanager
    def _replies(
        self, start: Any, sent: object, needs: Set[str], stop: Stop
    ) -> Iterator[Iterable[bytes]]:
        call = safe_at_exit(start(sent, metadata=self._metadata(needs)))
        stop.interrupt = call.cancel
        try:
            yield () if stop.is_set() else self._begun(call, needs)
        finally:
            call.cancel()

    def _metadata(self, needs: Set[str]) -> Metadata:
        return *self.connection.metadata, *introduction(needs)

    def _begun(self, call: Any, needs: Set[str]) -> Iterator[Any]:
        """A stream's messages. Until it has answered, a server's features are unknown."""
        with self._refusing_old(needs):
            first = list(itertools.islice(call, 1))
        check_features(call.initial_metadata(), needs, "client")
        return itertools.chain(first, call)

    @contextlib.contextmanager
    def _refusing_old(self, needs: Set[str]) -> Iterator[None]:
        """A server that did not understand the request may refuse it for the wrong reason."""
        try:
            yield
        except grpc.RpcError as error:
            if is_answer(error):
                failed: Any = error
                check_features(failed.initial_metadata(), needs, "client")
            raise
