"""The open streams, for `tokenreel status`, the log and the metrics. No batch depends on this."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from prometheus_client import Counter, Gauge, Histogram

from tokenreel.errors import Busy
from tokenreel.order.timeline import Cursor
from tokenreel.stream.read.block import RowBlock
from tokenreel.v1 import data_pb2 as pb
from tokenreel.wire import metrics
from tokenreel.wire.logs import event

_RATE_SECONDS = 30
_LARGEST_PLAN = 2**21

_tokens = Counter("tokenreel_tokens_served", "Tokens sent.", ["dataset"], registry=metrics.counted)
_bytes = Counter(
    "tokenreel_bytes_served", "Bytes of tokens sent.", ["dataset"], registry=metrics.counted
)
_open = Gauge("tokenreel_streams", "Open streams.", registry=metrics.counted)
_read_seconds = Histogram(
    "tokenreel_read_seconds",
    "Time to queue for and assemble one message.",
    buckets=metrics.SECONDS,
    registry=metrics.counted,
)


class Sent(NamedTuple):
    """What is counted of a block."""

    steps: range
    following: Cursor
    tokens: int
    size: int

    @classmethod
    def of(cls, block: RowBlock) -> "Sent":
        first, cursors, rows = block.steps
        ids = block.tokens.ids
        return cls(range(first, first + len(rows)), cursors[-1], len(ids), ids.nbytes)


class Meter:
    """One stream's position and rate."""

    def __init__(self, stream: pb.Stream, plan: bytes) -> None:
        self.stream = stream
        self.plan = plan if len(plan) <= _LARGEST_PLAN else b""  # serialized
        self.tokens = 0
        self._opened = self._last = time.monotonic()
        self._recent = 0.0  # tokens, each fading with its age

    def sending(self, sent: Sent, seconds: float) -> None:
        stream = self.stream
        now = time.monotonic()
        self._recent = self._faded(now) + sent.tokens
        self._last = now
        self.tokens += sent.tokens
        stream.waiting = ""
        stream.steps_per_message = len(sent.steps)
        stream.step = sent.steps.stop
        _, stream.cursor.epoch, stream.cursor.offset = sent.following
        _tokens.labels(stream.dataset).inc(sent.tokens)
        _bytes.labels(stream.dataset).inc(sent.size)
        _read_seconds.observe(seconds)

    def described(self) -> bytes:
        now = time.monotonic()
        window = -_RATE_SECONDS * math.expm1((self._opened - now) / _RATE_SECONDS)
        self.stream.tokens_per_second = self._faded(now) / max(window, 1e-3)
        self.stream.idle_seconds = now - self._last
        return self.stream.SerializeToString()

    def _faded(self, now: float) -> float:
        return self._recent * math.exp((self._last - now) / _RATE_SECONDS)


class Streams:
    """Use it from the event loop alone."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._taken = 0
        self._meters: set[Meter] = set()

    @contextlib.contextmanager
    def slot(self) -> Iterator[None]:
        if self._taken >= self._most:
            raise Busy(f"it has its limit of {self._most} streams; raise --max-streams")
        self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1

    @contextlib.contextmanager
    def metering(self, stream: pb.Stream, plan: bytes) -> Iterator[Meter]:
        meter = Meter(stream, plan)
        who = {key: getattr(stream, key) for key in ("run", "dataset", "rank", "peer")}
        self._meters.add(meter)
        event("stream opened", **who, epoch=stream.cursor.epoch, offset=stream.cursor.offset)
        try:
            with _open.track_inprogress():
                yield meter
        finally:
            self._meters.remove(meter)
            event("stream closed", **who, step=stream.step, tokens=meter.tokens)

    def __len__(self) -> int:
        return self._taken

    def described(self) -> dict[str, Any]:
        """Each stream, and each run's plan unless it is large, as serialized messages."""
        return {
            "streams": [meter.described() for meter in self._meters],
            "plans": {m.stream.run: m.plan for m in self._meters if m.stream.run and m.plan},
        }
