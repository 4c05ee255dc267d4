"""The backend for data servers. After any failure it asks again, from its own cursor."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import grpc

from tokenreel.arrays import Ints
from tokenreel.errors import MismatchError, UnavailableError
from tokenreel.store.snapshot import Info
from tokenreel.stream.inspect.questions import QUESTIONS
from tokenreel.stream.plan.features import needed_by
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import Portions, Request, Waiting
from tokenreel.stream.select.share import Share
from tokenreel.stream.settings import Settings
from tokenreel.trainer.backends.base import Stop, Warnings, same_tokenizer
from tokenreel.trainer.backends.client import Client, SentPlan
from tokenreel.trainer.backends.reports import Reports
from tokenreel.trainer.backends.tour import Tour
from tokenreel.values import Value, digest
from tokenreel.wire import messages
from tokenreel.wire.placement import Replica
from tokenreel.wire.replicas import Connection, Failure, Replicas
from tokenreel.wire.security import Security


class Remote:
    """A `Backend` for a dataset that one or more replicas serve."""

    reads_here = False

    def __init__(
        self,
        dataset: str,
        servers: str | Sequence[str],
        security: Security,
        rank: int,
        timeout: float,
    ) -> None:
        self.dataset = dataset
        self._timeout = timeout
        self._warn = Warnings(rank)
        client = functools.partial(Client, on_work=self._warn.of_work)
        self._replicas = Replicas(servers, client, security, rank)
        self._reports = Reports(self._replicas, dataset)
        self._latest: SentPlan | None = None
        self._checked: tuple[Connection, str] | None = None  # the latest plan, and who checked it

    def exists(self) -> bool:
        def call(client: Client, left: float) -> bool:
            return self.dataset in client.call("ListDatasets", left).datasets

        return any(self._replicas.ask_all(call, self._timeout).values())

    def beside(self, other: str) -> str:
        return PurePath(other).name

    def describe(self, plan: Plan) -> Info:
        def call(client: Client, left: float) -> Info:
            if self._checked != (client.connection, plan.key):  # it must have the plan's data
                client.check_plan(self.dataset, self._sent(plan), left)
            reply = client.call("DescribeDataset", left, dataset=self.dataset)
            return messages.read_info(reply.info)

        return self._replicas.ask(call, self._timeout)

    def tokenizer_json(self, sha256: str) -> str:
        def call(client: Client, left: float) -> str:
            reply = client.call("GetTokenizer", left, dataset=self.dataset)
            return same_tokenizer(reply.tokenizer_json, sha256)

        return self._replicas.ask(call, self._timeout)

    def resolve(self, basis: Settings | Plan) -> Plan:
        if isinstance(basis, Plan) and not basis.growing:
            sent = self._sent(basis)

            def check(client: Client, left: float) -> None:
                self._warn(client.check_plan(self.dataset, sent, left))
                self._checked = client.connection, sent.plan.key

            self._replicas.ask(check, self._timeout)
            return basis
        fields = self._about(basis)

        def call(client: Client, left: float) -> Plan:
            reply = client.call("ResolvePlan", left, **fields)
            self._warn(reply.warning)
            return messages.read_plan(reply.plan)

        plans = self._replicas.ask_all(call, self._timeout)
        if isinstance(basis, Settings):
            return self._commonest(plans)
        # Each replica's copy of the build may have got to another point.
        return max(plans.values(), key=lambda plan: (not plan.growing, _tokens(plan)))

    def stream(
        self, request: Request, portions: Portions, stop: Stop
    ) -> Iterator[RowBlock | Waiting]:
        """Goes round the replicas for as long as it takes. The loader decides when to give up."""
        tour = Tour(self._replicas, request, self._sent(request.plan), portions, self._warn)
        return tour.items(stop)

    def epoch_rows(
        self, plan: Plan, epoch: int, max_steps: int | None
    ) -> Iterator[tuple[Ints, Ints]]:
        def call(client: Client, left: float) -> Iterator[Any]:
            return client.list_rows(epoch=epoch, max_steps=max_steps, **self._about(plan))

        try:
            for reply in self._replicas.ask(call, self._timeout):
                yield messages.integers(reply.sources), messages.integers(reply.row_ids)
        except grpc.RpcError as error:
            raise UnavailableError(
                f"the list of rows broke off ({error.details()}). List them again."
            ) from None

    def ask(self, plan: Plan, query: Value) -> Any:
        question = QUESTIONS[type(query)]
        fields = self._about(plan) | messages.as_fields(query)
        fields["needs"] |= question.needs(query)
        if question.has_text:
            fields["raw"] = True

        def call(client: Client, left: float) -> Any:
            return messages.read_value(client.call(question.rpc, left, **fields), question.reply)

        return self._replicas.ask(call, self._timeout)

    def report(self, plan: Plan, share: Share, figures: dict[str, Any], timeout: float) -> None:
        self._reports.send(plan, share, figures, timeout)

    def close(self) -> None:
        self._replicas.close()

    def _about(self, basis: Settings | Plan) -> dict[str, Any]:
        """The arguments of a call that name the run."""
        fields = {"dataset": self.dataset, "needs": needed_by(basis)}
        if isinstance(basis, Settings):
            return fields | {"settings": messages.settings_message(basis)}
        return fields | {"plan": self._sent(basis).message}

    def _sent(self, plan: Plan) -> SentPlan:
        sent = self._latest
        if not sent or sent.plan.key != plan.key:
            sent = self._latest = SentPlan(plan)
        return sent

    def _commonest(self, plans: dict[Replica, Plan]) -> Plan:
        """Where replicas differ, all ranks take the commonest plan, or the longest, or first."""
        marks = {replica: digest([plan.pins, plan.phases]) for replica, plan in plans.items()}
        votes = Counter(marks.values())
        chosen = max(plans, key=lambda replica: (votes[marks[replica]], _tokens(plans[replica])))
        for replica in plans:
            if marks[replica] != marks[chosen]:
                reason = f"its copy of {self.dataset!r} differs from that of {chosen.address}"
                self._replicas.pass_over(Failure(replica, reason, MismatchError(reason)))
        return plans[chosen]


def _tokens(plan: Plan) -> int:
    return sum(pin.tokens for pin in plan.pins)
