"""Sends a stream's messages: each when the client asks for it, or as fast as it takes them."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor

from tokenreel.dataserver.budget import Budget
from tokenreel.dataserver.streams import Meter, Sent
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
_SMALL_LEASE_SECONDS = 5
_LARGE_BUDGET = 2**28
_READING_THREADS = 8  # they mostly wait for the disk
_REMINDER_SECONDS = 2.5
_NO_MEMORY = Waiting(
    "the server's memory for large steps is taken by other streams. Add replicas or workers, or "
    "use more ranks or a smaller global_batch_size"
)


class Resources:
    """What a server's streams share. `streams` says how many there are."""

    def __init__(self, binder: Binder, streams: Callable[[], int]) -> None:
        self.binder = binder
        self.streams = streams
        self.small = Budget(_SMALL_BUDGET, _SMALL_LEASE_SECONDS)
        self.large = Budget(_LARGE_BUDGET)
        self.threads: dict[str, Executor] = collections.defaultdict(
            lambda: ThreadPoolExecutor(_READING_THREADS)  # so that no dataset stalls another
        )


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
        self._threads: Executor | None = None  # None: those for starting, which may index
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
        binder = self._resources.binder
        self._step_bytes = await asyncio.to_thread(largest_step_bytes, binder, self._request)
        self._threads = self._resources.threads[self._request.dataset]

    async def _send(self, portion: Portion, asked: bool) -> bool:
        """The next block, after any waiting. False at the end of the stream."""
        self._portion = portion
        size = max(min(portion.size, portion.steps * self._step_bytes), self._step_bytes)
        budget = self._resources.large if size > _MOST_BYTES else self._resources.small
        while True:
            started = time.monotonic()
            with contextlib.ExitStack() as stack:
                granted = stack.enter_context(budget.asking(size))
                while not granted.done():
                    await asyncio.wait([granted], timeout=_REMINDER_SECONDS)
                    if not granted.done() and size > _MOST_BYTES:
                        await self._say(_NO_MEMORY)
                made = await asyncio.get_running_loop().run_in_executor(self._threads, self._next)
                if made is None:
                    return False
                if not isinstance(made, Waiting):
                    if not asked and size <= _MOST_BYTES:
                        stack.close()  # it may be long before this client reads
                    self._meter.sending(made[0], time.monotonic() - started)
                    self._threads = self._resources.threads[self._request.dataset]
                    await self._call.write(made[1])
                    return True
            self._threads = None
            await self._say(made)
            await asyncio.sleep(POLL_SECONDS)

    def _next(self) -> tuple[Sent, bytes] | Waiting | None:
        item = next(self._items, None)
        if item is None or isinstance(item, Waiting):
            return item
        return Sent.of(item), encode_block(item)

    async def _say(self, waiting: Waiting) -> None:
        stream = self._meter.stream
        if waiting.reason != stream.waiting or time.monotonic() > self._said_at + _REMINDER_SECONDS:
            stream.waiting = waiting.reason
            self._said_at = time.monotonic()
            await self._call.write(encode_block(waiting))
