"""The one table between tokenreel's errors and gRPC statuses."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import grpc

from tokenreel import errors
from tokenreel.values import printable

T = TypeVar("T")

_KEY = "tokenreel-error"
_LONGEST_MESSAGE = 2000  # in bytes, each up to three on the wire; clients may refuse 8 KiB
_CODES: dict[type[errors.TokenreelError], grpc.StatusCode] = {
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
)


@contextlib.asynccontextmanager
async def reporting(context: "grpc.aio.ServicerContext[Any, Any]") -> AsyncIterator[None]:
    """In a handler, end the call with the status of any tokenreel error."""
    try:
        yield
    except errors.TokenreelError as error:
        message = printable(str(error)).encode()[:_LONGEST_MESSAGE].decode(errors="ignore")
        kind = next(kind for kind in _CODES if isinstance(error, kind))
        await context.abort(_CODES[kind], message, ((_KEY, kind.__name__),))


async def answer(context: Any, work: Callable[[], T]) -> T:
    """In a handler, do some work off the event loop."""
    async with reporting(context):
        return await asyncio.to_thread(work)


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
