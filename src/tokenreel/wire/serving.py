"""Runs a gRPC service, with health and reflection, until a signal stops it."""

import asyncio
import errno
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenreel.errors import UsageError
from tokenreel.wire.channel import SERVER_OPTIONS, split_address

_GRACE_SECONDS = 0.5  # streams do not end by themselves, and clients resume from their cursor


def serve(
    name: str, register: Callable[[Any], None], listen: str, ready: Callable[[str], None]
) -> None:
    """`ready` is given the address once calls are accepted, with the real port if it was 0."""
    host, port = split_address(listen)
    _check_free(host, port)
    asyncio.run(_serve(name, register, host, port, ready))


async def _serve(
    name: str, register: Callable[[Any], None], host: str, port: int, ready: Callable[[str], None]
) -> None:
    server: Any = grpc.aio.server(options=SERVER_OPTIONS)
    register(server)
    checks: Any = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [name, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise _cannot_listen(host, port, "it is taken") from None

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await server.start()
    ready(f"{host}:{port}")
    await stop.wait()
    await checks.enter_graceful_shutdown()
    await server.stop(_GRACE_SECONDS)


def _check_free(host: str, port: int) -> None:
    """gRPC gives no reason for a failure, and is content with just one of a name's addresses."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise _cannot_listen(host, port, "the host is unknown") from None
    failures = []
    for family, *_, address in found:
        try:
            socket.create_server(address, family=family).close()
        except OSError as error:
            failures.append(error)
    taken = any(error.errno == errno.EADDRINUSE for error in failures)
    if taken or len(failures) == len(found):
        reason = "it is taken" if taken else os.strerror(failures[0].errno or 0)
        raise _cannot_listen(host, port, reason)


def _cannot_listen(host: str, port: int, reason: str) -> UsageError:
    return UsageError(f"cannot listen on {host}:{port}: {reason}. Choose another with --listen.")
