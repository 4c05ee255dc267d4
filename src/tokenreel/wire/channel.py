"""Addresses, and connections that notice a dead peer."""

import functools
import os
import re
import sys
from typing import Any, TypeVar

import grpc

from tokenreel.errors import UsageError
from tokenreel.wire.security import Tls, read_tls

Call = TypeVar("Call")

_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):(\d{1,5})")
_NO_PROXY = ("grpc.enable_http_proxy", 0)  # http_proxy would apply even to loopback
CLIENT_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # A frozen server is noticed within 7 s. Without ping_timeout_ms it would take a minute.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.min_reconnect_backoff_ms", 4000),  # despite its name, how long connecting may take
    ("grpc.max_reconnect_backoff_ms", 1000),  # the default grows to two minutes
    # A fixed window, which is how far a server of release 0.1 sends ahead.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 12 * 2**20),
    ("grpc.http2.max_frame_size", 2**20),
    ("grpc.use_local_subchannel_pool", 1),
    _NO_PROXY,
]
SERVER_OPTIONS = [
    # A client that has vanished without closing is dropped within a minute.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 64 * 2**20),
    # The ranks of a run all call at once. By default, those after the first 1,000 may be dropped.
    ("grpc.server.max_pending_requests", 2**16),
    ("grpc.server.max_pending_requests_hard_limit", 2**16),
    ("grpc.server_max_unrequested_time_in_server", 3600),  # seconds
    # Clients ping while their trainer is paused. By default that gets them disconnected.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if not match or int(match[2]) > 65535:
        raise UsageError(f"{address!r} is not an address. Write HOST:PORT, like 127.0.0.1:50051.")
    return match[1], int(match[2])


def connect(address: str, tls: Tls | None = None, name: str = "") -> grpc.Channel:
    """`name` is the host that the server's certificate must have, if not the address's own."""
    options = CLIENT_OPTIONS
    if os.environ.get("TOKENREEL_USE_PROXY", "") not in ("", "0"):
        options = [option for option in options if option != _NO_PROXY]
    if not tls:
        return grpc.insecure_channel(f"dns:///{address}", options)
    named = [("grpc.ssl_target_name_override", name)] if name else []
    credentials = grpc.ssl_channel_credentials(*read_tls(tls))
    return grpc.secure_channel(f"dns:///{address}", credentials, [*options, *named])


def safe_at_exit(call: Call) -> Call:
    """A streaming call that cannot hang the process as it ends.

    gRPC's finalizer takes the call's lock. By then Python has stopped gRPC's threads wherever they
    were, and with a frozen server, one of them held that lock in about one exit in 200.
    """
    kind: Any = type(call)
    call.__class__ = _without_last_finalizer(kind)
    return call


@functools.cache
def _without_last_finalizer(kind: Any) -> Any:
    def finalize(call: Any, is_finalizing: Any = sys.is_finalizing) -> None:  # globals may be gone
        if not is_finalizing():
            kind.__del__(call)

    return type(kind.__name__, (kind,), {"__del__": finalize})
