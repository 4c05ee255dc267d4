"""A thread that tells a data server how far the training loop has got, for people to watch."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.select.share import Share
from tokenreel.trainer.position import Position
from tokenreel.trainer.prefetch import Prefetcher

Send = Callable[[Plan, Share, dict[str, Any], float], None]  # the last is a timeout

_RATE_SECONDS = 30
_REPORTS_A_SECOND = 512  # from all the ranks of a large run
_LAST_SECONDS = 0.3  # that closing waits for the last report


class _Sample(NamedTuple):
    time: float
    steps: int
    waited: float


class Reporter:
    """It only looks at the position and the prefetcher, so the loop never waits for it."""

    def __init__(
        self, send: Send, position: Position, prefetcher: Prefetcher, max_steps: int | None
    ) -> None:
        self._send = send
        self._position = position
        self._prefetcher = prefetcher
        self._max_steps = max_steps
        self._interval = min(max(prefetcher.pace.share.world_size / _REPORTS_A_SECOND, 2), 8)
        self._samples = deque([self._sample()], maxlen=round(_RATE_SECONDS / self._interval))
        self._stepped = time.monotonic()  # when a step was last seen to have ended
        self._process = os.getpid()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tokenreel-report", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if os.getpid() == self._process:
            self._closed.set()
            if threading.current_thread() is not self._thread:  # the collector may run there too
                self._thread.join(_LAST_SECONDS)

    def _run(self) -> None:
        self._report(self._interval)
        while not self._closed.wait(self._interval):
            self._report(self._interval)
        if self._prefetcher.is_open:
            self._report(_LAST_SECONDS)

    def _sample(self) -> _Sample:
        return _Sample(time.monotonic(), self._position.steps_ended, self._prefetcher.waited)

    def _report(self, timeout: float) -> None:
        position = self._position
        then, now = self._samples[0], self._sample()
        if now.steps != self._samples[-1].steps:
            self._stepped = now.time
        self._samples.append(now)
        seconds = max(now.time - then.time, 1e-3)
        steps_per_second = (now.steps - then.steps) / seconds
        step_tokens = position.global_batch_size * position.ordering.seq_len(position.step)
        figures = {
            "step": position.step,
            "max_steps": self._max_steps,
            "steps_per_second": steps_per_second,
            "tokens_per_second": steps_per_second * step_tokens,
            "waiting": min(max(now.waited - then.waited, 0) / seconds, 1),
            "idle_seconds": now.time - self._stepped,
            "interval_seconds": self._interval,
            "ended": self._closed.is_set() or position.finished,
        }
        self._send(position.plan, self._prefetcher.pace.share, figures, timeout)
