"""The loader's backend for data servers. After any failure it asks again from its own cursor."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from tokenreel.arrays import Ints
from tokenreel.errors import MismatchError, UnavailableError
from tokenreel.store.snapshot import Info
from tokenreel.stream.inspect.questions import QUESTIONS
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Request, Waiting
from tokenreel.stream.settings import Settings
from tokenreel.trainer.backends import BLOCK_BYTES, Stop, same_tokenizer
from tokenreel.trainer.ranks import job_name
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import DataServiceStub
from tokenreel.values import Value, digest
from tokenreel.wire import messages
from tokenreel.wire.batches import decode_block
from tokenreel.wire.replicas import Failure, Replica, Replicas, pauses
from tokenreel.wire.security import Security

_PATIENCE = 4  # seconds of waiting for a build on one replica


class _Stub(DataServiceStub):
    def __init__(self, channel: grpc.Channel) -> None:
        super().__init__(channel)
        method = f"/{pb.DESCRIPTOR.services_by_name['DataService'].full_name}/StreamBatches"
        self.StreamBytes: Any = channel.unary_stream(
            method, pb.StreamBatchesRequest.SerializeToString
        )


class Remote:
    def __init__(
        self,
        dataset: str,
        servers: str | Sequence[str],
        security: Security,
        rank: int,
        timeout: float,
    ) -> None:
        self._dataset, self._timeout, self._warns = dataset, timeout, rank == 0
        self._replicas = Replicas(servers, _Stub, security, rank)
        self._plans: dict[str, pb.Plan] = {}  # each with the latest pins that it has read from

    def exists(self) -> bool:
        def call(stub: DataServiceStub, left: float) -> bool:
            reply = stub.ListDatasets(pb.ListDatasetsRequest(), left, self._replicas.metadata)
            return self._dataset in reply.datasets

        return any(self._replicas.ask_all(call, self._timeout).values())

    def describe(self, plan: Plan) -> Info:
        request = pb.DescribeDatasetRequest(dataset=self._dataset)
        check = pb.ResolvePlanRequest(dataset=self._dataset, plan=messages.plan_message(plan))

        def call(stub: DataServiceStub, left: float) -> Info:
            stub.ResolvePlan(check, left, self._replicas.metadata)  # it must have the plan's data
            return messages.read_info(
                stub.DescribeDataset(request, left, self._replicas.metadata).info
            )

        return self._replicas.ask(call, self._timeout)

    def tokenizer_json(self, sha256: str) -> str:
        request = pb.GetTokenizerRequest(dataset=self._dataset)

        def call(stub: DataServiceStub, left: float) -> str:
            reply = stub.GetTokenizer(request, left, self._replicas.metadata)
            return same_tokenizer(reply.tokenizer_json, sha256)

        return self._replicas.ask(call, self._timeout)

    def resolve(self, basis: Settings | Plan) -> Plan:
        """Where replicas differ, all ranks take the commonest plan, or the longest, or first."""
        request = pb.ResolvePlanRequest(dataset=self._dataset)
        if isinstance(basis, Plan):
            request.plan.CopyFrom(messages.plan_message(basis))
        else:
            request.settings.CopyFrom(messages.settings_message(basis))

        def call(stub: DataServiceStub, left: float) -> Plan:
            reply = stub.ResolvePlan(request, left, self._replicas.metadata)
            if reply.warning and self._warns:
                self._warns = False
                logging.getLogger("tokenreel").warning("%s", reply.warning)
            return messages.read_plan(reply.plan)

        if isinstance(basis, Plan) and not basis.growing:
            return self._replicas.ask(call, self._timeout)
        plans = self._replicas.ask_all(call, self._timeout)
        if isinstance(basis, Plan):
            return max(plans.values(), key=lambda plan: (not plan.growing, _tokens(plan)))
        marks = {replica: digest([plan.pins, plan.phases]) for replica, plan in plans.items()}
        votes = Counter(marks.values())
        chosen = max(plans, key=lambda replica: (votes[marks[replica]], _tokens(plans[replica])))
        for replica in plans:
            if marks[replica] != marks[chosen]:
                reason = f"its copy of {self._dataset!r} differs from that of {chosen.address}"
                self._replicas.pass_over(Failure(replica, reason, MismatchError(reason)))
        return plans[chosen]

    def stream(self, request: Request, stop: Stop) -> Iterator[RowBlock | Waiting]:
        """Goes round the replicas for as long as it takes. The loader decides when to give up."""
        plan = self._plans.setdefault(digest(request.plan), messages.plan_message(request.plan))
        message = pb.StreamBatchesRequest(
            dataset=self._dataset,
            max_steps=request.max_steps,
            message_bytes=BLOCK_BYTES,
            run=digest([job_name(request.share), self._dataset, request.plan])[:8],
            **request.share._asdict(),
        )
        message.cursor.CopyFrom(messages.cursor_message(request.cursor))
        wait = pauses()
        while not stop.is_set():
            replicas, waiting = self._replicas.in_turn(), ""
            failures: list[Failure] = []
            for replica in replicas:
                served = time.monotonic()
                try:
                    for item in self._read(replica, message, plan, stop):
                        while failures:
                            self._replicas.pass_over(failures.pop())
                        if isinstance(item, RowBlock):
                            self._replicas.succeeded(replica)
                            wait = pauses()
                        elif len(replicas) > 1 and time.monotonic() > served + _PATIENCE:
                            waiting = item.reason  # another's copy of the build may be further on
                            break
                        yield item
                        served = time.monotonic() if isinstance(item, RowBlock) else served
                    else:
                        return
                except grpc.RpcError as error:
                    if stop.is_set():
                        return
                    failures.append(self._replicas.failed(replica, error))
            if len(failures) == len(replicas):
                waiting = self._replicas.conclude(failures)
            yield Waiting(waiting or failures[0].reason)
            stop.wait(next(wait))

    def _read(
        self, replica: Replica, request: pb.StreamBatchesRequest, plan: pb.Plan, stop: Stop
    ) -> Iterator[RowBlock | Waiting]:
        """One call. It keeps the request's cursor, and the plan's pins, ready for the next."""
        request.plan.CopyFrom(plan)
        call = self._replicas.stub(replica).StreamBytes(request, metadata=self._replicas.metadata)
        stop.interrupt = call.cancel
        try:
            for item in map(decode_block, () if stop.is_set() else call):
                if isinstance(item, RowBlock):
                    if item.pins:
                        plan.CopyFrom(messages.with_pins(plan, item.pins))
                    _, request.cursor.epoch, request.cursor.offset = item.steps.cursors[-1]
                yield item
        finally:
            call.cancel()

    def epoch_rows(
        self, plan: Plan, epoch: int, max_steps: int | None
    ) -> Iterator[tuple[Ints, Ints]]:
        request = pb.ListRowsRequest(
            dataset=self._dataset,
            plan=messages.plan_message(plan),
            epoch=epoch,
            max_steps=max_steps,
        )

        def call(stub: DataServiceStub, left: float) -> Iterator[Any]:
            replies = stub.ListRows(request, metadata=self._replicas.metadata)
            return itertools.chain(list(itertools.islice(replies, 1)), replies)

        try:
            for reply in self._replicas.ask(call, self._timeout):
                yield messages.integers(reply.sources), messages.integers(reply.row_ids)
        except grpc.RpcError as error:
            raise UnavailableError(
                f"the list of rows broke off ({error.details()}). List them again."
            ) from None

    def ask(self, plan: Plan, query: Value) -> Any:
        question = QUESTIONS[type(query)]
        request = getattr(pb, f"{question.rpc}Request")(
            dataset=self._dataset, plan=messages.plan_message(plan), **messages.as_fields(query)
        )
        if hasattr(request, "raw"):
            request.raw = True

        def call(stub: DataServiceStub, left: float) -> Any:
            reply = getattr(stub, question.rpc)(request, left, self._replicas.metadata)
            return messages.read_value(reply, question.reply)

        return self._replicas.ask(call, self._timeout)

    def close(self) -> None:
        self._replicas.close()


def _tokens(plan: Plan) -> int:
    return sum(pin.tokens for pin in plan.pins)
