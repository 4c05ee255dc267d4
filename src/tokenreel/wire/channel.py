"""Connections that notice a dead peer, and calls that wait for a server to return."""

import logging
import re
import time
from collections.abc import Callable
from typing import TypeVar

import grpc

from tokenreel.errors import UnavailableError, UsageError
from tokenreel.wire.status import refusal

T = TypeVar("T")

RETRY_PAUSE = 0.05
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):(\d{1,5})")
_CLIENT_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # A frozen server is noticed within 7 s. Without ping_timeout_ms it would take a minute.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),  # the default grows to two minutes
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),  # http_proxy would apply even to loopback
]
SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # by default, a second server silently shares a taken port
    ("grpc.max_receive_message_length", 64 * 2**20),
    # Clients ping while their trainer is paused. By default that gets them disconnected.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]

log = logging.getLogger("tokenreel")


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not match or int(match[2]) > 65535:
        raise UsageError(f"{address!r} is not an address. Write HOST:PORT, like 127.0.0.1:50051.")
    return match[1], int(match[2])


def connect(address: str) -> grpc.Channel:
    split_address(address)
    return grpc.insecure_channel(f"dns:///{address}", _CLIENT_OPTIONS)


def call_patiently(call: Callable[[float], T], address: str, timeout: float) -> T:
    """Make a call, which is given the seconds left, until it is answered or they run out."""
    deadline, warned = time.monotonic() + timeout, False
    while True:
        try:
            return call(min(max(deadline - time.monotonic(), RETRY_PAUSE), 1e6))
        except grpc.RpcError as error:
            if refused := refusal(error, address):
                raise refused from None
            if time.monotonic() + RETRY_PAUSE >= deadline:
                raise UnavailableError(
                    f"no answer from {address} in {timeout:g} s ({error.details()}). Check that "
                    "the server is running there, or raise the timeout."
                ) from None
        if not warned:
            log.warning("cannot reach %s; trying for up to %g s", address, timeout)
            warned = True
        time.sleep(RETRY_PAUSE)
