"""The loader's backend for a data server. After any failure it asks again from its own cursor."""

import logging
from collections.abc import Iterator
from typing import Any

import grpc

from tokenreel.errors import UnavailableError
from tokenreel.store.array import Ints
from tokenreel.store.snapshot import Info
from tokenreel.stream.chunks import Chunk, Request, Waiting
from tokenreel.stream.plan import Plan
from tokenreel.stream.settings import Settings
from tokenreel.trainer.backends import Stop
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import DataServiceStub
from tokenreel.wire import messages
from tokenreel.wire.channel import RETRY_PAUSE, call_patiently, connect
from tokenreel.wire.status import refusal

log = logging.getLogger("tokenreel")


class Remote:
    local = False

    def __init__(self, dataset: str, address: str, timeout: float) -> None:
        self._dataset, self._address, self._timeout = dataset, address, timeout
        self._channel = connect(address)
        self._stub = DataServiceStub(self._channel)

    def describe(self) -> Info:
        request = pb.DescribeDatasetRequest(dataset=self._dataset)
        return messages.read_info(self._call(self._stub.DescribeDataset, request).dataset)

    def tokenizer_json(self) -> str:
        request = pb.GetTokenizerRequest(dataset=self._dataset)
        return str(self._call(self._stub.GetTokenizer, request).tokenizer_json)

    def resolve(self, basis: Settings | Plan) -> Plan:
        request = pb.ResolvePlanRequest(dataset=self._dataset)
        if isinstance(basis, Plan):
            request.plan.CopyFrom(messages.plan_message(basis))
        else:
            request.settings.CopyFrom(messages.settings_message(basis))
        return messages.read_plan(self._call(self._stub.ResolvePlan, request).plan)

    def stream(self, request: Request, stop: Stop) -> Iterator[Chunk | Waiting]:
        message = pb.StreamBatchesRequest(
            dataset=self._dataset,
            plan=messages.plan_message(request.plan),
            rank=request.share.rank,
            world_size=request.share.world_size,
            max_steps=request.max_steps,
        )
        cursor, connected = request.cursor, True
        while not stop.is_set():
            message.cursor.CopyFrom(messages.cursor_message(cursor))
            call = self._stub.StreamBatches(message)
            stop.interrupt = call.cancel
            try:
                if not stop.is_set():
                    for item in map(messages.read_chunk, call):
                        cursor = item.cursors[-1] if isinstance(item, Chunk) else cursor
                        connected = True
                        yield item
                return
            except grpc.RpcError as error:
                if refused := refusal(error, self._address):
                    raise refused from None
                reason = f"cannot reach {self._address} ({error.details()})"
            finally:
                call.cancel()
            if connected and not stop.is_set():
                log.warning("%s; reconnecting", reason)
            connected = False
            yield Waiting(reason)
            stop.wait(RETRY_PAUSE)

    def epoch_rows(
        self, plan: Plan, epoch: int, max_steps: int | None
    ) -> Iterator[tuple[Ints, Ints]]:
        request = pb.ListRowsRequest(
            dataset=self._dataset,
            plan=messages.plan_message(plan),
            epoch=epoch,
            max_steps=max_steps,
        )
        try:
            for reply in self._stub.ListRows(request):
                yield messages.integers(reply.sources), messages.integers(reply.ids)
        except grpc.RpcError as error:
            lost = UnavailableError(f"lost {self._address} while listing rows. List them again.")
            raise refusal(error, self._address) or lost from None

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Any, request: Any) -> Any:
        return call_patiently(
            lambda left: method(request, timeout=left), self._address, self._timeout
        )
