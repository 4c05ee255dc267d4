"""Makes many calls to a file system: in turn while they are quick, and together once they wait."""

import resource
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from tokenreel.threads import on_threads

T = TypeVar("T")
R = TypeVar("R")

_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_MOST_THREADS = 64
_SECTORS_A_PAGE = 8
# In seconds. Threads cost more than they save, unless calls wait for longer than this.
_PATIENCE = 1e-3
_PATIENCE_A_CALL = 50e-6


def in_flight(call: Callable[[T], R], items: Sequence[T], on_disk: bool = False) -> list[R]:
    """Like `list(map(call, items))`, with the latency of a slow disk or a network hidden.

    A busy process also waits, for its interpreter, and threads would make that worse. So if the
    calls are known to be `on_disk`, waiting counts only once that has been read from.
    """
    results: list[R] = []
    if not items:
        return results
    started = time.perf_counter()
    worked = time.thread_time()
    activity = disk_activity()
    look_at = started + _PATIENCE
    for item in items:
        if (now := time.perf_counter()) > look_at:
            waited = now - started - (time.thread_time() - worked)
            spare = _PATIENCE + _PATIENCE_A_CALL * len(results) - waited
            if spare < 0 and (not on_disk or disk_activity() != activity):
                return results + on_threads(call, items[len(results) :], _MOST_THREADS)
            look_at = now + max(spare, _PATIENCE)
        results.append(call(item))
    return results


def disk_activity() -> int:
    """About how many pages this thread has read from a disk."""
    usage = resource.getrusage(_THREAD)
    return usage.ru_majflt + usage.ru_inblock // _SECTORS_A_PAGE
