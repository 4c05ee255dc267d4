"""The one table between tokenreel's errors and gRPC statuses."""

import re
from typing import Any

import grpc

from tokenreel import errors
from tokenreel.wording import printable


class Unauthenticated(errors.AccessError):
    """The token is missing or wrong."""


_KEY = "tokenreel-error"
_RETRY = "tokenreel-retry"  # the server itself says to ask again, or elsewhere
_WORKING = "tokenreel-working-bin"  # sent ahead of a slow reply, with the reason
_LONGEST_MESSAGE = 2000  # in bytes, each up to three on the wire; clients may refuse 8 KiB
_BEFORE_A_CAUSE = re.compile(
    r"^failed to connect to all addresses; last error: \w+: (ipv[46]:\S+: )?"
    r"(Failed to connect to remote host: )?(connect: )?"
)
_CODES: dict[type[errors.TokenreelError], grpc.StatusCode] = {
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.UsageError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.InputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.MismatchError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.DataError: grpc.StatusCode.DATA_LOSS,
    errors.BuildError: grpc.StatusCode.ABORTED,
    errors.AccessError: grpc.StatusCode.PERMISSION_DENIED,
    errors.UnavailableError: grpc.StatusCode.OUT_OF_RANGE,
    errors.TokenreelError: grpc.StatusCode.UNKNOWN,
}
_TRANSPORT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,  # "Stream removed", or a proxy's HTTP 500
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)


def status_of(error: Exception) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str], ...]]:
    """The code, message and trailing metadata that a call ends with."""
    message = printable(str(error)).encode()[:_LONGEST_MESSAGE].decode(errors="ignore")
    if isinstance(error, errors.Busy):
        return grpc.StatusCode.RESOURCE_EXHAUSTED, message, ((_RETRY, "busy"),)
    if isinstance(error, errors.Outage):
        return grpc.StatusCode.UNAVAILABLE, message, ((_RETRY, "outage"),)
    code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
    public = (name for name, kind in errors.ERRORS.items() if isinstance(error, kind))
    return code, message, ((_KEY, next(public, "TokenreelError")),)


def work_notice(what: str) -> tuple[str, bytes]:
    return _WORKING, printable(what).encode()[:_LONGEST_MESSAGE]


def work_in(metadata: Any) -> str:
    """What a server has said that it is working on, in a reply's initial metadata."""
    return bytes(dict(metadata or ()).get(_WORKING, b"")).decode(errors="ignore")


def cause_of(error: grpc.RpcError) -> str:
    """Why a connection failed, such as "Connection refused", without gRPC's words around it."""
    return _BEFORE_A_CAUSE.sub("", error.details() or "")


def says_retry(error: grpc.RpcError) -> bool:
    metadata: Any = error.trailing_metadata() or ()
    return _RETRY in dict(metadata)


def is_answer(error: grpc.RpcError) -> bool:
    """Whether it comes from a server itself, and not from the network or a proxy."""
    metadata: Any = error.trailing_metadata() or ()
    return _KEY in dict(metadata) or error.code() == grpc.StatusCode.UNIMPLEMENTED


def refusal(error: grpc.RpcError, address: str) -> errors.TokenreelError | None:
    """The error that the server gave, or None if the connection failed and may be tried again."""
    metadata: Any = error.trailing_metadata() or ()
    if name := dict(metadata).get(_KEY):
        return errors.ERRORS.get(name, errors.TokenreelError)(error.details())
    if error.code() in _TRANSPORT:
        return None
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return errors.UsageError(
            f"{address} does not offer this service. Check the port: data servers and builders "
            "have their own."
        )
    return errors.TokenreelError(f"{address} answered {error.code().name}: {error.details()}")
