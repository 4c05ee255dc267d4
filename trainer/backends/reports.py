"""Sends a loader's progress to a data server. It is best effort: a report that fails is dropped."""

import contextlib
from typing import Any

import grpc

from tokenreel.errors import TokenreelError
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.select.share import Share
from tokenreel.trainer.backends.client import Client, Serialized
from tokenreel.trainer.ranks.find import job_name, run_name
from tokenreel.values import digest
from tokenreel.wire.messages import plan_message
from tokenreel.wire.placement import Replica
from tokenreel.wire.replicas import Replicas

_LARGEST_PLAN = 2**21


class Reports:
    """One rank's, which go to the replica that it prefers."""

    def __init__(self, replicas: Replicas[Client], dataset: str) -> None:
        self._replicas = replicas
        self._dataset = dataset
        self._latest: Replica | None = None
        self._plan: tuple[Plan, Serialized] | None = None

    def send(self, plan: Plan, share: Share, figures: dict[str, Any], timeout: float) -> None:
        if not self._plan or self._plan[0] is not plan:
            self._plan = plan, Serialized.of(plan_message(plan))
        serialized = self._plan[1]
        fields = figures | share._asdict()
        fields |= {
            "run": run_name(share, self._dataset, plan),
            "job": digest([job_name(share), self._dataset])[:8],
            "dataset": self._dataset,
            "split": plan.settings.split,
            "plan_sha256": serialized.sha256,
        }
        # ValueError is for a channel that has just been closed.
        with contextlib.suppress(grpc.RpcError, TokenreelError, ValueError):
            former, self._latest = self._latest, self._replicas.in_turn()[0]
            client = self._replicas.client(self._latest)
            if client.report(timeout, **fields).send_plan and len(serialized.data) <= _LARGEST_PLAN:
                client.report(timeout, **fields, plan=serialized.data)
            if former and former != self._latest:
                self._replicas.client(former).report(timeout, **fields, moved=True)
