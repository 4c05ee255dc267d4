"""Sends a stream's messages: each when the client asks for it, or as fast as it takes them."""

import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import Callable

from tokenreel.dataserver.budget import Budget
from tokenreel.dataserver.streams import Meter, Sent
from tokenreel.dataserver.work import Work, until_done
from tokenreel.stream.bound import Binder
from tokenreel.stream.plan.following import POLL_SECONDS
from tokenreel.stream.read.stream import (
    MOST_BLOCK_STEPS,
    Portion,
    Request,
    Waiting,
    largest_step_bytes,
    stream,
)
from tokenreel.wire.batches import encode_block
from tokenreel.wire.guard import Call

_USUAL_BYTES = 2**20  # for clients that have gRPC's default limit
_MOST_BYTES = 2**23
# A stream that does not ask for its messages always has one waiting, so those share a total.
_ALL_UNASKED_BYTES = 2**27
_LEAST_UNASKED_BYTES = 2**16
# Each of these bytes is in memory up to three times. Large steps wait apart from the others.
_SMALL_BUDGET = 2**26
_LARGE_BUDGET = 2**28
# A client that has stopped reading gives its bytes back to a budget, unless there are very many.
_LEASE_SECONDS = 5
_MOST_LEASED_BYTES = 2**26
_REMINDER_SECONDS = 2.5
_NO_MEMORY = Waiting(
    "the server's memory for large steps is taken by other streams. Add replicas or workers, or "
    "use more ranks or a smaller global_batch_size"
)


_Made = tuple[Sent, bytes] | Waiting | None  # None at the end of a stream


class Resources:
    """What a server's streams share. `streams` says how many there are."""

    def __init__(self, binder: Binder, work: Work, streams: Callable[[], int]) -> None:
        self.binder = binder
        self.work = work
        self.streams = streams
        self.small = Budget(_SMALL_BUDGET)
        self.large = Budget(_LARGE_BUDGET)
        # What each dataset may be reading at once, so that one which hangs leaves room for others.
        self.reading = collections.defaultdict[str, Budget](lambda: Budget(_SMALL_BUDGET // 2))


class Sender:
    """One stream. `message_bytes` is what its client asked for, or 0."""

    def __init__(
        self, resources: Resources, request: Request, message_bytes: int, meter: Meter, call: Call
    ) -> None:
        self._resources = resources
        self._request = request
        self._meter = meter
        self._call = call
        self._most_bytes = min(message_bytes or _USUAL_BYTES, _MOST_BYTES)
        self._portion = Portion(0)
        self._items = stream(resources.binder, request, lambda: self._portion)
        self._step_bytes = 0
        self._under_way = True  # not after waiting for a build, when it may have to index
        self._said_at = 0.0

    async def pull(self, steps: int) -> None:
        """Send these steps, and then as many as each later request asks for."""
        await self._start()
        while True:
            steps = min(max(steps, 1), MOST_BLOCK_STEPS)
            if not await self._send(Portion(self._most_bytes, steps), asked=True):
                return
            if not (request := await self._call.read()):
                return
            steps = request.steps

    async def push(self) -> None:
        await self._start()
        while True:
            fair = max(_ALL_UNASKED_BYTES // self._resources.streams(), _LEAST_UNASKED_BYTES)
            if not await self._send(Portion(min(self._most_bytes, fair)), asked=False):
                return

    async def _start(self) -> None:
        """This can take minutes of indexing, so it holds no budget and no reading thread."""
        measure = functools.partial(largest_step_bytes, self._resources.binder, self._request)
        self._step_bytes = await self._resources.work.run(
            self._request.dataset, measure, self._say_working
        )

    async def _send(self, portion: Portion, asked: bool) -> bool:
        """The next block, after any waiting. False at the end of the stream."""
        self._portion = portion
        size = max(min(portion.size, portion.steps * self._step_bytes), self._step_bytes)
        while True:
            started = time.monotonic()
            with contextlib.ExitStack() as holding:
                made = await self._make(size, holding)
                if made is None:
                    return False
                if not isinstance(made, Waiting):
                    if not asked and size <= _MOST_BYTES:
                        holding.close()  # it may be long before this client reads
                    self._meter.sending(made[0], time.monotonic() - started)
                    self._under_way = True
                    await self._call.write(made[1])
                    return True
            self._under_way = False
            await self._say(made)
            await asyncio.sleep(POLL_SECONDS)

    async def _make(self, size: int, holding: contextlib.ExitStack) -> _Made:
        """Wait for room, and read. The room for its message is left with `holding`."""
        resources = self._resources
        dataset = self._request.dataset
        lease = _LEASE_SECONDS if size <= _MOST_LEASED_BYTES else None
        with contextlib.ExitStack() as reading:
            if size > _MOST_BYTES:
                granted = holding.enter_context(resources.large.asking(size, lease))
                while not granted.done():
                    await asyncio.wait([granted], timeout=_REMINDER_SECONDS)
                    if not granted.done():
                        await self._say(_NO_MEMORY)
            else:
                turn = reading.enter_context(resources.reading[dataset].asking(size))
                await until_done(turn, dataset, self._say_working)
                await holding.enter_context(resources.small.asking(size, lease))
            return await resources.work.run(dataset, self._next, self._say_working, self._under_way)

    def _next(self) -> _Made:
        item = next(self._items, None)
        if item is None or isinstance(item, Waiting):
            return item
        return Sent.of(item), encode_block(item)

    async def _say_working(self, what: str) -> None:
        await self._say(Waiting(what, working=True))

    async def _say(self, waiting: Waiting) -> None:
        stream = self._meter.stream
        if waiting.reason != stream.waiting or time.monotonic() > self._said_at + _REMINDER_SECONDS:
            stream.waiting = waiting.reason
            self._said_at = time.monotonic()
            await self._call.write(encode_block(waiting))
