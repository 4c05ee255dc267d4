"""Runs a gRPC service in this process, with health, reflection and metrics, until a signal."""

import asyncio
import contextlib
import errno
import functools
import os
import resource
import signal
import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client.core import Metric

from tokenreel.errors import UsageError
from tokenreel.wire.channel import SERVER_OPTIONS, split_address
from tokenreel.wire.guard import Guard, Parser
from tokenreel.wire.http import PageRequest, Reply, serve_http
from tokenreel.wire.logs import event
from tokenreel.wire.metrics import exposition
from tokenreel.wire.security import Security, read_tls

_MOST_FILES = 10_240  # all that macOS gives, though it says that there is no limit
_GRACE_SECONDS = 0.3  # streams do not end by themselves, and clients resume from their cursor


SetHealth = Callable[[bool], Awaitable[None]]


class Service(Protocol):
    """What `serve` runs: gRPC handlers, metrics and pages."""

    name: str

    @property
    def parsers(self) -> Mapping[str, Parser]:
        """For the methods that read their own requests."""

    def register(self, server: Any) -> None: ...

    def metrics(self) -> Iterable[Metric]: ...

    def page(self, request: PageRequest) -> Reply: ...

    async def background(self, set_health: SetHealth) -> None:
        """Runs once calls are accepted."""


class Endpoint(NamedTuple):
    """Where a service listens, and whom it admits."""

    listen: str
    http: str | None
    security: Security
    insecure: bool = False
    shared: bool = False  # other processes of this server listen on the same ports

    def check(self) -> None:
        for address in filter(None, (self.listen, self.http)):
            bind(address).close()
            self.security.check_server(split_address(address)[0], self.insecure)


def serve(service: Service, endpoint: Endpoint, ready: Callable[[Endpoint], None]) -> None:
    """`ready` is called once calls are accepted, with the real ports in place of any 0."""
    allow_many_files()
    if endpoint.http:
        listener = bind(endpoint.http, endpoint.shared)
        listener.listen()
        serve_http(listener, endpoint.security, functools.partial(_page, service))
        endpoint = endpoint._replace(http=bound_address(endpoint.http, listener))
    asyncio.run(_serve(service, endpoint, ready))


def allow_many_files() -> None:
    """Each client's connection counts, and the soft limit is often 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _page(service: Service, request: PageRequest) -> Reply:
    if request.path == "/metrics":
        return Reply(exposition(service.metrics), kind="text/plain; version=0.0.4")
    return service.page(request)


async def _serve(service: Service, endpoint: Endpoint, ready: Callable[[Endpoint], None]) -> None:
    # By default, gRPC lets a second server silently share a taken port.
    options = [*SERVER_OPTIONS, ("grpc.so_reuseport", int(endpoint.shared))]
    server: Any = grpc.aio.server(
        options=options, interceptors=[Guard(service.name, endpoint.security, service.parsers)]
    )
    service.register(server)
    checks: Any = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)

    async def set_health(good: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", service.name):
            await checks.set(name, statuses.SERVING if good else statuses.NOT_SERVING)

    await set_health(True)
    reflection.enable_server_reflection(
        [service.name, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        if tls := endpoint.security.tls:
            ca, key, cert = read_tls(tls)
            credentials = grpc.ssl_server_credentials([(key or b"", cert or b"")], ca, bool(ca))
            port = server.add_secure_port(endpoint.listen, credentials)
        else:
            port = server.add_insecure_port(endpoint.listen)
    except RuntimeError:
        raise _cannot_listen(endpoint.listen, "it is taken") from None

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await server.start()
    background = asyncio.create_task(service.background(set_health))
    await asyncio.sleep(0)
    address = f"{split_address(endpoint.listen)[0]}:{port}"
    event("started", service=service.name, address=address, process=os.getpid())
    ready(endpoint._replace(listen=address))
    await stop.wait()
    event("draining")
    await checks.enter_graceful_shutdown()
    await server.stop(_GRACE_SECONDS)
    background.cancel()


def bind(address: str, shared: bool = False) -> socket.socket:
    """gRPC gives no reason for a failure to bind, and settles for one of a name's addresses."""
    host, port = split_address(address)
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise _cannot_listen(address, "the host is unknown") from None
    bound, failures = [], []
    for family, kind, _, _, place in sorted(found):
        try:
            candidate = socket.socket(family, kind)
            candidate.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            candidate.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
            candidate.bind(place)
            bound.append(candidate)
        except OSError as error:
            failures.append(error.errno or 0)
    if errno.EADDRINUSE in failures:
        raise _cannot_listen(address, "it is taken")
    if not bound:
        raise _cannot_listen(address, os.strerror(failures[0]))
    for spare in bound[1:]:
        spare.close()
    return bound[0]


def bound_address(asked: str, bound: socket.socket) -> str:
    return f"{split_address(asked)[0]}:{bound.getsockname()[1]}"


def _cannot_listen(address: str, reason: str) -> UsageError:
    return UsageError(f"cannot listen on {address}: {reason}. Choose another address.")
