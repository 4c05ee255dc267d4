"""A client's connections to the servers that can answer it. Failing over is asking the next."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import grpc

from tokenreel.errors import TokenreelError, UnavailableError, UsageError
from tokenreel.wire.channel import connect, split_address
from tokenreel.wire.security import Security
from tokenreel.wire.status import refusal

C = TypeVar("C")
T = TypeVar("T")

log = logging.getLogger("tokenreel")


class Replica(NamedTuple):
    """One server."""

    address: str
    name: str  # the host as it was given, which its certificate must have


class Connection(NamedTuple):
    """What it takes to call one replica."""

    channel: grpc.Channel
    metadata: tuple[tuple[str, str], ...]  # for every call


class Failure(NamedTuple):
    """Why a replica did not serve."""

    replica: Replica
    reason: str
    refused: TokenreelError | None  # its answer; None if it gave none, and may yet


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
        self._channels: dict[Replica, grpc.Channel] = {}
        self._unfit: set[Replica] = set()  # tried last, until they next succeed
        self._reported: dict[Replica, str] = {}
        self._lock = threading.Lock()

    def listed(self) -> list[Replica]:
        """In the same order on every rank. Names are looked up afresh."""
        return list(dict.fromkeys(r for host, port in self._given for r in _look_up(host, port)))

    def in_turn(self) -> list[Replica]:
        """Starting with this rank's own, so that ranks spread evenly."""
        replicas = self.listed()
        fit = [replica for replica in replicas if replica not in self._unfit] or replicas
        own = self._rank % len(fit)
        return [*fit[own:], *fit[:own], *(replica for replica in replicas if replica not in fit)]

    def client(self, replica: Replica) -> C:
        with self._lock:
            if replica not in self._channels:
                self._channels[replica] = connect(replica.address, self._security.tls, replica.name)
            channel = self._channels[replica]
        return self._make_client(Connection(channel, self._security.metadata))

    def failed(self, replica: Replica, error: grpc.RpcError | TokenreelError) -> Failure:
        if isinstance(error, TokenreelError):
            return Failure(replica, str(error), error)
        refused = refusal(error, replica.address)
        if refused:
            return Failure(replica, str(refused), refused)
        with self._lock:  # a new channel tries at once, where this one would back off
            self._channels.pop(replica, None)
        return Failure(replica, f"no answer from {replica.address} ({error.details()})", None)

    def pass_over(self, failure: Failure) -> None:
        """Report a replica, once for each kind of fault, and try it last from now on."""
        self._unfit.add(failure.replica)
        kind = type(failure.refused).__name__
        if self._reported.get(failure.replica) != kind:
            self._reported[failure.replica] = kind
            prefix = f"passing over {failure.replica.address}: " if failure.refused else ""
            log.warning("%s%s", prefix, failure.reason)

    def succeeded(self, replica: Replica) -> None:
        self._unfit.discard(replica)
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
        [answer] = self._answers(call, timeout, everyone=False).values()
        return answer

    def ask_all(self, call: Callable[[C, float], T], timeout: float) -> dict[Replica, T]:
        """The answer of each that gives one, as soon as at least one does."""
        return self._answers(call, timeout, everyone=True)

    def close(self) -> None:
        with self._lock:
            while self._channels:
                self._channels.popitem()[1].close()

    def _answers(
        self, call: Callable[[C, float], T], timeout: float, everyone: bool
    ) -> dict[Replica, T]:
        deadline, wait, first_round = time.monotonic() + timeout, pauses(), True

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
            answers, failures = {}, []
            with ThreadPoolExecutor(min(len(replicas), 32)) as threads:
                each = threads.map if everyone and len(replicas) > 1 else map
                for replica, result in zip(replicas, each(attempt, replicas), strict=True):
                    if isinstance(result, Failure):
                        failures.append(result)
                        continue
                    answers[replica] = result
                    if not everyone:
                        break
            if answers:
                for failure in failures:
                    self.pass_over(failure)
                for replica in answers:
                    self.succeeded(replica)
                return answers
            if hurried:
                continue
            reason, pause = self.conclude(failures), next(wait)
            if time.monotonic() + pause >= deadline:
                raise UnavailableError(
                    f"after {timeout:g} s, {reason}. Check that the server is running there, and "
                    "that both ends agree about TLS; or raise the timeout."
                )
            time.sleep(pause)


def pauses() -> Iterator[float]:
    """Between rounds of attempts."""
    yield from (0.05, 0.1, 0.2)
    while True:
        yield 0.4


def _look_up(host: str, port: int) -> list[Replica]:
    as_given = [Replica(f"{host}:{port}", host.strip("[]"))]
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return as_given  # gRPC says why, and the name may yet appear
    # A server with both kinds of address is one server.
    four = sorted({str(address[0]) for family, *_, address in found if family == socket.AF_INET})
    six = sorted({f"[{address[0]}]" for family, *_, address in found if family == socket.AF_INET6})
    addresses = four or six
    return [Replica(f"{ip}:{port}", host) for ip in addresses] if len(addresses) > 1 else as_given
