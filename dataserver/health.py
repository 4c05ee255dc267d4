"""What is wrong with a server's storage, for its health, its log and its metrics."""

import logging
from typing import get_args

from prometheus_client import Counter, Gauge

from tokenreel.store import mended, watch
from tokenreel.wire import metrics
from tokenreel.wire.logs import event
from tokenreel.wire.serving import SetHealth

_stuck = Gauge("tokenreel_stuck_reads", "Reads that make no progress.", registry=metrics.counted)
_mended = Counter(
    "tokenreel_mended",
    "Cached files that failed a check, and so are fetched or derived again.",
    ["kind"],
    registry=metrics.counted,
)
for _kind in get_args(mended.Kind):
    _mended.labels(_kind)
mended.listeners.append(lambda kind: _mended.labels(kind).inc())


class Health:
    """A server is unhealthy for as long as any of its workers has a stuck read."""

    def __init__(self, set_health: SetHealth) -> None:
        self._set_health = set_health
        self._good = True
        self.stuck: list[str] = []

    async def look(self, others_stuck: bool) -> None:
        before, self.stuck = self.stuck, watch.stuck()
        _stuck.set(len(self.stuck))
        if self.stuck and not before:
            event("stuck", logging.ERROR, error=self.stuck[0])
        elif before and not self.stuck:
            event("no longer stuck")
        if (good := not (self.stuck or others_stuck)) != self._good:
            self._good = good
            await self._set_health(good)
