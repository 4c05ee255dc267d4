"""A client's connections to the servers that can answer it. Failing over is asking the next."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenreel.errors import TokenreelError, UnavailableError, UsageError
from tokenreel.threads import in_background
from tokenreel.wire.channel import connect, split_address
from tokenreel.wire.placement import Replica, look_up, preferred
from tokenreel.wire.security import Security
from tokenreel.wire.status import cause_of, refusal, says_retry, work_in

C = TypeVar("C")
T = TypeVar("T")

log = logging.getLogger("tokenreel")

# A server gives up on a stuck read sooner than this, and can say which it is.
SILENCE_SECONDS = 12.0
_HEALTH_SECONDS = 1.5
_FIRST_REST = 30  # seconds; it doubles each time that a replica is there and does not serve
_LONGEST_REST = 600


class Connection(NamedTuple):
    """What it takes to call one replica."""

    channel: grpc.Channel
    metadata: tuple[tuple[str, str], ...]  # for every call


class Failure(NamedTuple):
    """Why a replica did not serve."""

    replica: Replica
    reason: str
    refused: TokenreelError | None  # its answer; None if it gave none, and may yet
    away: bool = False  # it could not be reached, so its health will show when it is back

    @classmethod
    def silent(cls, replica: Replica, seconds: float) -> "Failure":
        return cls(replica, f"no answer from {replica.address} in {seconds:.0f} s", None)


@dataclass(frozen=True)
class _Link(Generic[C]):
    """A channel and its stubs. Making a stub on a channel that was just closed is a segfault."""

    channel: grpc.Channel
    client: C
    health: Any


class Replicas(Generic[C]):
    """The servers at some addresses. A name with several addresses stands for all of them.

    `client` makes what callers are given for each.
    """

    def __init__(
        self,
        servers: str | Sequence[str],
        client: Callable[[Connection], C],
        security: Security,
        rank: int = 0,
    ) -> None:
        given = servers.split(",") if isinstance(servers, str) else servers
        if not isinstance(given, Sequence) or not given:
            raise UsageError(f"server is {servers!r}. Give HOST:PORT, or a list of them.")
        self._given = [
            split_address(item.strip() if isinstance(item, str) else item) for item in given
        ]
        self._make_client = client
        self._security = security
        self._rank = rank
        self._links: dict[Replica, _Link[C]] = {}
        self._unfit: dict[Replica, float] = {}  # when each may be gone back to; the latest is last
        self._rests: dict[Replica, float] = {}
        self._reported: dict[Replica, str] = {}
        self._lock = threading.Lock()

    def listed(self) -> list[Replica]:
        """In the same order on every rank. Names are looked up afresh."""
        return list(dict.fromkeys(r for host, port in self._given for r in look_up(host, port)))

    def in_turn(self) -> list[Replica]:
        """This rank's preference, except that those which have failed come last."""
        replicas = preferred(self.listed(), self._rank)
        unfit = [replica for replica in list(self._unfit) if replica in replicas]
        return [replica for replica in replicas if replica not in unfit] + unfit

    def better_than(self, current: Replica) -> Replica | None:
        """A healthy one that this rank prefers, unless it has lately failed to serve."""
        better = itertools.takewhile(current.__ne__, preferred(self.listed(), self._rank))
        due = [replica for replica in better if self._unfit.get(replica, 0) <= time.monotonic()]
        checks = [(replica, in_background(self._is_healthy, replica)) for replica in due]
        for replica, check in checks:
            if check.result():
                return replica
            self._unfit.setdefault(replica, 0)
        return None

    def client(self, replica: Replica) -> C:
        return self._link(replica).client

    def failed(self, replica: Replica, error: grpc.RpcError | TokenreelError) -> Failure:
        if isinstance(error, TokenreelError):
            return Failure(replica, str(error), error)
        if refused := refusal(error, replica.address):
            return Failure(replica, str(refused), refused)
        if says_retry(error):
            return Failure(replica, f"{replica.address} cannot serve: {error.details()}", None)
        self._disconnect(replica)
        call: Any = error
        if call.code() == grpc.StatusCode.DEADLINE_EXCEEDED and (
            work := work_in(call.initial_metadata())
        ):
            return Failure(replica, f"{replica.address} is still {work}", None)
        reason = f"no answer from {replica.address} ({cause_of(error)})"
        return Failure(replica, reason, None, away=True)

    def set_aside(self, failure: Failure) -> None:
        """Try a replica last from now on."""
        replica = failure.replica
        with self._lock:
            now = time.monotonic()
            until = self._unfit.pop(replica, 0)
            if failure.away:
                until = 0
                self._rests.pop(replica, None)
            elif until < now:
                rest = self._rests.get(replica, _FIRST_REST)
                self._rests[replica] = min(2 * rest, _LONGEST_REST)
                until = now + rest
            self._unfit[replica] = until

    def pass_over(self, failure: Failure) -> None:
        """Set a replica aside, and report it, once for each kind of fault."""
        self.set_aside(failure)
        kind = type(failure.refused).__name__
        if self._reported.get(failure.replica) != kind:
            self._reported[failure.replica] = kind
            prefix = f"passing over {failure.replica.address}: " if failure.refused else ""
            log.warning("%s%s", prefix, failure.reason)

    def succeeded(self, replica: Replica) -> None:
        self._unfit.pop(replica, None)
        self._reported.pop(replica, None)

    def conclude(self, failures: Sequence[Failure]) -> str:
        """After a round in which none served: raise if all refused, or else say why."""
        if all(failure.refused for failure in failures):
            raise failures[0].refused or AssertionError
        for failure in failures:
            self.pass_over(failure)
        return "; ".join(failure.reason for failure in failures)

    def ask(self, call: Callable[[C, float], T], timeout: float) -> T:
        """The first answer that any gives. `call` is told the seconds left."""
        return next(iter(self._answers(call, timeout, everyone=False).values()))

    def ask_all(self, call: Callable[[C, float], T], timeout: float) -> dict[Replica, T]:
        """The answer of each that gives one, as soon as at least one does."""
        return self._answers(call, timeout, everyone=True)

    def close(self) -> None:
        """It takes no lock, since the collector may call it on any thread."""
        links, self._links = self._links, {}
        for link in list(links.values()):
            link.channel.close()

    def _link(self, replica: Replica) -> _Link[C]:
        if link := self._links.get(replica):
            return link
        channel = connect(replica.address, self._security.tls, replica.name)
        client = self._make_client(Connection(channel, self._security.metadata))
        link = _Link(channel, client, health_pb2_grpc.HealthStub(channel))
        return self._links.setdefault(replica, link)

    def _disconnect(self, replica: Replica) -> None:
        """A new channel tries at once, where this one would back off."""
        self._links.pop(replica, None)

    def _is_healthy(self, replica: Replica) -> bool:
        try:
            check = self._link(replica).health.Check
            reply = check(health_pb2.HealthCheckRequest(), _HEALTH_SECONDS)
        except (grpc.RpcError, ValueError):  # the second if the loader has just been closed
            self._disconnect(replica)
            return False
        return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)

    def _answers(
        self, call: Callable[[C, float], T], timeout: float, everyone: bool
    ) -> dict[Replica, T]:
        deadline = time.monotonic() + timeout
        waits = pauses()
        first_round = True
        said: dict[Replica, Failure] = {}  # why each could not serve, when it last said

        def attempt(replica: Replica) -> T | Failure:
            try:
                return call(self.client(replica), min(max(deadline - time.monotonic(), 0.1), 1e6))
            except (grpc.RpcError, TokenreelError) as error:
                return self.failed(replica, error)

        while True:
            replicas = self.listed() if everyone else self.in_turn()
            fit = [replica for replica in replicas if replica not in self._unfit]
            hurried = first_round and everyone and 0 < len(fit) < len(replicas)
            replicas, first_round = fit if hurried else replicas, False  # a frozen one takes 4 s
            results = _round(attempt, replicas, everyone)
            failures = [result for result in results.values() if isinstance(result, Failure)]
            answers = {
                r: result for r, result in results.items() if not isinstance(result, Failure)
            }
            if answers:
                for failure in failures:
                    self.pass_over(failure)
                for replica in answers:
                    self.succeeded(replica)
                return answers
            if hurried:
                continue
            self.conclude(failures)
            said |= {failure.replica: failure for failure in failures if not failure.away}
            if time.monotonic() + (pause := next(waits)) >= deadline:  # it may have cut these short
                raise _timed_out(timeout, [said.get(f.replica, f) for f in failures])
            time.sleep(pause)


def _timed_out(timeout: float, failures: Sequence[Failure]) -> UnavailableError:
    reasons = "; ".join(failure.reason.rstrip(".") for failure in failures)
    fix = "Put that right, or try again. A loader can be given a longer `timeout`."
    if any(failure.away for failure in failures):
        fix = "Check that the server is running there, and that both ends agree about TLS."
    return UnavailableError(f"after {timeout:g} s, {reasons}. {fix}")


def _round(
    attempt: Callable[[Replica], T | Failure], replicas: Sequence[Replica], everyone: bool
) -> dict[Replica, T | Failure]:
    """Ask all together, or in turn until one answers. A silent one does not hold up the rest."""
    if len(replicas) == 1:
        return {replicas[0]: attempt(replicas[0])}
    left = list(replicas)
    running: dict[Future[T | Failure], tuple[Replica, float]] = {}
    results: dict[Replica, T | Failure] = {}
    deadline = math.inf
    while (left or running) and time.monotonic() < deadline:
        for _ in range(len(left) if everyone else min(len(left), 1)):
            replica = left.pop(0)
            running[in_background(attempt, replica)] = replica, time.monotonic()
        done, _ = wait(running, min(deadline - time.monotonic(), SILENCE_SECONDS), FIRST_COMPLETED)
        for future in done:
            results[running.pop(future)[0]] = future.result()
            if not isinstance(future.result(), Failure):
                deadline = min(deadline, time.monotonic() + (SILENCE_SECONDS if everyone else 0))
    for replica, started in running.values():
        if (seconds := time.monotonic() - started) >= SILENCE_SECONDS:
            results[replica] = Failure.silent(replica, seconds)
    return {replica: results[replica] for replica in replicas if replica in results}


def pauses() -> Iterator[float]:
    """Between rounds of attempts."""
    yield from (0.05, 0.1, 0.2)
    while True:
        yield 0.4
