"""One rank's stream, from whichever replica will serve it."""

import copy
import time
from collections.abc import Generator, Iterator

import grpc

from tokenreel.errors import TokenreelError
from tokenreel.stream.read.block import RowBlock
from tokenreel.stream.read.stream import ONE_STEP, Portions, Request, Waiting
from tokenreel.trainer.backends.base import Stop, Warnings
from tokenreel.trainer.backends.client import Client, SentPlan
from tokenreel.trainer.backends.lookout import Lookout, Visit
from tokenreel.wire.placement import Replica
from tokenreel.wire.replicas import Failure, Replicas, pauses

_PATIENCE = 4  # seconds of waiting for a build on one replica


class Tour:
    """Each replica in turn is asked from the cursor after the last block."""

    def __init__(
        self,
        replicas: Replicas[Client],
        request: Request,
        sent: SentPlan,
        portions: Portions,
        warn: Warnings,
    ) -> None:
        self._replicas = replicas
        self._request = request
        self._sent = sent
        self._portions = portions
        self._warn = warn
        self._pauses = pauses()
        # The replicas that have been left since the last block.
        self._failed: dict[Replica, Failure] = {}
        self._behind: dict[Replica, Waiting] = {}  # on a build that is being followed

    def items(self, stop: Stop) -> Iterator[RowBlock | Waiting]:
        with Lookout(self._replicas, self._rehearse, stop) as lookout:
            while not stop.is_set():
                replicas = self._replicas.in_turn()
                untried = [r for r in replicas if r not in self._failed and r not in self._behind]
                if not untried:
                    yield self._end_round()
                    stop.wait(next(self._pauses))
                elif (yield from self._visit(lookout, untried[0], len(replicas) == 1)):
                    return

    def _visit(
        self, lookout: Lookout, replica: Replica, alone: bool
    ) -> Generator[RowBlock | Waiting, None, bool]:
        """What one replica gives. The result is whether that has ended the run."""
        visit = lookout.visit(replica, alone)
        served = time.monotonic()
        try:
            client = self._replicas.client(replica)
            items = client.stream(self._request, self._sent, self._portions, visit.stop)
            for item in visit.timed(items):
                for failure in self._failed.values():
                    self._replicas.pass_over(failure)
                if isinstance(item, RowBlock):
                    self._advance(replica, item)
                    lookout.served()
                elif item.working:
                    self._warn.of_work(item.reason)
                elif not visit.alone and time.monotonic() > served + _PATIENCE:
                    self._replicas.set_aside(Failure(replica, item.reason, None))
                    self._behind[replica] = item  # another's copy may be further on
                    return False
                yield item
                if isinstance(item, RowBlock) or item.working:
                    served = time.monotonic()
        except (grpc.RpcError, TokenreelError) as error:
            if not visit.stop.is_set():
                visit.failure = self._replicas.failed(replica, error)
        if visit.failure:
            self._replicas.set_aside(visit.failure)
            self._failed[replica] = visit.failure
            yield Waiting(visit.failure.reason)
        return not visit.failure and not visit.stop.is_set()

    def _rehearse(self, visit: Visit) -> bool:
        """Whether a replica gives the next step, which is then thrown away."""
        client = self._replicas.client(visit.replica)
        items = client.stream(self._request, copy.copy(self._sent), lambda: ONE_STEP, visit.stop)
        try:
            for item in visit.timed(items):
                if isinstance(item, RowBlock) or not item.working:
                    return isinstance(item, RowBlock)
            return False
        finally:
            visit.stop.set()

    def _advance(self, replica: Replica, block: RowBlock) -> None:
        self._replicas.succeeded(replica)
        self._request = self._request._replace(cursor=block.steps.cursors[-1])
        self._pauses = pauses()
        self._failed.clear()
        self._behind.clear()

    def _end_round(self) -> Waiting:
        """Why none has served. If all have refused, that is final."""
        waits = list(self._behind.values())
        reason = waits[0] if waits else Waiting(self._replicas.conclude([*self._failed.values()]))
        self._failed.clear()
        self._behind.clear()
        return reason
