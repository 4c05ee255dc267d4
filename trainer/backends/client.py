"""Calls to one data server."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence, Set
from typing import Any

import grpc

from tokenreel.stream.plan.features import needed_by
from tokenreel.stream.plan.plan import Pin, Plan
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Request, Waiting
from tokenreel.trainer.backends.base import BLOCK_BYTES, Stop
from tokenreel.trainer.ranks.find import job_name
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import DataServiceStub
from tokenreel.values import digest
from tokenreel.wire import messages
from tokenreel.wire.batches import decode_block
from tokenreel.wire.replicas import Connection
from tokenreel.wire.status import is_answer
from tokenreel.wire.versions import Metadata, check_features, introduction, understood

_STREAM = f"/{pb.DESCRIPTOR.services_by_name['DataService'].full_name}/StreamBatches"


class SentPlan:
    """A plan as a message, which is slow to make if it is large.

    Streams send it with the pins that they have read from, so a server with other data refuses.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.message = messages.plan_message(plan)
        self.pins: Sequence[Pin] = ()  # of a growing plan, once a stream has told them
        self._serialized: tuple[Sequence[Pin], bytes] | None = None

    def for_stream(self) -> bytes:
        """As a request with no other field. Its bytes are the same on every rank."""
        pins = self.pins
        if not self._serialized or self._serialized[0] is not pins:
            message = messages.with_pins(self.message, pins) if pins else self.message
            request = pb.StreamBatchesRequest(plan=message)
            self._serialized = pins, request.SerializeToString(deterministic=True)
        return self._serialized[1]


class Client:
    """The data service of one replica. A request is given as its fields, and what it `needs`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = DataServiceStub(connection.channel)

    def call(self, rpc: str, timeout: float, needs: Set[str] = frozenset(), **fields: Any) -> Any:
        request = getattr(pb, f"{rpc}Request")(**fields)
        with self._refusing_old(needs):
            reply, call = getattr(self._stub, rpc).with_call(
                request, timeout, self._metadata(needs)
            )
        check_features(call.initial_metadata(), needs, "client")
        if hasattr(reply, "plan"):
            understood(reply.plan, "client")
        return reply

    def list_rows(self, needs: Set[str], **fields: Any) -> Iterator[pb.ListRowsResponse]:
        """It has begun, or been refused, by the time that this returns."""
        request = pb.ListRowsRequest(**fields)
        return self._begun(self._stub.ListRows(request, metadata=self._metadata(needs)), needs)

    def stream(self, request: Request, sent: SentPlan, stop: Stop) -> Iterator[RowBlock | Waiting]:
        rest = pb.StreamBatchesRequest(
            dataset=request.dataset,
            cursor=messages.cursor_message(request.cursor),
            max_steps=request.max_steps,
            message_bytes=BLOCK_BYTES,
            run=digest([job_name(request.share), request.dataset, request.plan.key])[:8],
            **request.share._asdict(),
        )
        needs = needed_by(request.plan)
        start: Any = self._connection.channel.unary_stream(_STREAM)
        call = start(sent.for_stream() + rest.SerializeToString(), metadata=self._metadata(needs))
        stop.interrupt = call.cancel
        try:
            for item in map(decode_block, () if stop.is_set() else self._begun(call, needs)):
                if isinstance(item, RowBlock):
                    sent.pins = item.pins or sent.pins
                    yield item._replace(pins=sent.pins)  # a stream that was dropped may have told
                else:
                    yield item
        finally:
            call.cancel()

    def _metadata(self, needs: Set[str]) -> Metadata:
        return *self._connection.metadata, *introduction(needs)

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
