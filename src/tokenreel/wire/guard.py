"""Wraps every call to a service: checks its caller, counts it, and gives errors their status."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Set
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tokenreel.errors import Busy, TokenreelError, UsageError, require
from tokenreel.store.files import is_shortage
from tokenreel.wire import metrics
from tokenreel.wire.logs import event, log
from tokenreel.wire.security import Security
from tokenreel.wire.status import Unauthenticated, status_of, work_notice
from tokenreel.wire.versions import check_features, introduction, understood

Parser = Callable[[bytes], Any]


class Call:
    """One call, as its handler sees it."""

    def __init__(self, context: Any, parse: Parser) -> None:
        self._context = context
        self._parse = parse
        self._opened = False

    def peer(self) -> str:
        return str(self._context.peer())

    def check_features(self, needs: Set[str] = frozenset()) -> None:
        check_features(self._context.invocation_metadata(), needs, "server")

    async def open_reply(self, needs: Set[str] = frozenset()) -> None:
        """Say what the reply needs of the client, which is refused if it lacks any of that."""
        if not self._opened:
            self._opened = True
            await self._context.send_initial_metadata(introduction(needs))
        if needs:
            self.check_features(needs)

    async def say_working(self, what: str) -> None:
        """Tell a unary call's client why its reply is slow. Only the first reason is sent."""
        if not self._opened:
            self._opened = True
            await self._context.send_initial_metadata((*introduction(set()), work_notice(what)))

    async def read(self) -> Any:
        """The next request of a stream, or None once the client has sent its last."""
        data = await self._context.read()
        return self._parse(data) if isinstance(data, bytes) else None

    async def write(self, message: object) -> None:
        await self.open_reply()
        await self._context.write(message)


class Guard(grpc.aio.ServerInterceptor):
    """Stands before one service's handlers. Health and reflection are not guarded.

    `parsers` are for the methods that read their own requests.
    """

    def __init__(self, service: str, security: Security, parsers: Mapping[str, Parser]) -> None:
        self._prefix = f"/{service}/"
        self._security = security
        self._parsers = parsers

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        handler = await continuation(details)
        if handler is None or not details.method.startswith(self._prefix):
            return handler
        method = details.method.removeprefix(self._prefix)
        admitted = self._security.admits(
            dict(details.invocation_metadata or ()).get("authorization", "")
        )

        def parsed(data: bytes) -> Any:
            """Only once the token has been checked."""
            try:
                if method in self._parsers:
                    return self._parsers[method](data)
                return understood(handler.request_deserializer(data), "server")
            except DecodeError:
                raise UsageError(
                    f"this is not a {method} request. Check the client's proto."
                ) from None

        async def unary(request: Any, context: Any) -> Any:
            started = time.perf_counter()
            async with _guarded(method, context, admitted, parsed) as call:
                reply = await handler.unary_unary(parsed(request), call)
            metrics.call_seconds.labels(method).observe(time.perf_counter() - started)
            return reply

        async def streaming(requests: Any, context: Any) -> None:
            """Even a lone request is read as a stream, or gRPC would keep it for the whole call."""
            async with _guarded(method, context, admitted, parsed) as call:
                request = await call.read()
                require(request is not None, f"this {method} call has no request. Send one.")
                await (handler.unary_stream or handler.stream_stream)(request, call)

        def serialized(reply: Any) -> Any:
            return reply if isinstance(reply, bytes) else handler.response_serializer(reply)

        wrapped: dict[str, Any] = {"unary_unary": unary}
        if handler.response_streaming:
            wrapped = {"request_streaming": True, "unary_stream": None, "stream_stream": streaming}
        return handler._replace(
            **wrapped, request_deserializer=None, response_serializer=serialized
        )


@contextlib.asynccontextmanager
async def _guarded(method: str, context: Any, admitted: bool, parse: Parser) -> AsyncIterator[Call]:
    call = Call(context, parse)
    code = grpc.StatusCode.OK
    try:
        if not admitted:
            raise Unauthenticated(
                "the server needs a token, and the one given is missing or wrong. Set "
                "TOKENREEL_TOKEN, or with grpcurl, add -H 'authorization: Bearer TOKEN'."
            )
        call.check_features()
        yield call
        await call.open_reply()
    except asyncio.CancelledError:
        code = grpc.StatusCode.CANCELLED
        raise
    except Exception as error:
        if isinstance(error, grpc.aio.BaseError) or context.done():  # the client left
            code = grpc.StatusCode.CANCELLED
            return
        if is_shortage(error):
            lacking = "memory" if isinstance(error, MemoryError) else error
            error = Busy(f"it has run short of a resource ({lacking}); raise its limits")
        elif not isinstance(error, TokenreelError):
            log.exception("bug", extra={"fields": {"method": method}})
            error = TokenreelError(f"the server met a bug ({type(error).__name__}). See its log.")
        code, message, metadata = status_of(error)
        event(
            "refused",
            logging.WARNING,
            method=method,
            code=code.name,
            peer=context.peer(),
            error=message,
        )
        await call.open_reply()  # or the client would take this for a server with no features
        await context.abort(code, message, metadata)
    finally:
        metrics.calls.labels(method, code.name).inc()
