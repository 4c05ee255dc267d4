"""Makes many calls to a file system: in turn while they are quick, and together once they wait."""

import operator
import resource
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

T = TypeVar("T")
R = TypeVar("R")

_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_MOST_THREADS = 64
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
                return results + _on_threads(call, items[len(results) :])
            look_at = now + max(spare, _PATIENCE)
        results.append(call(item))
    return results


def disk_activity() -> tuple[int, int]:
    """It changes when this thread reads from a disk."""
    usage = resource.getrusage(_THREAD)
    return usage.ru_majflt, usage.ru_inblock


def _on_threads(call: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Its threads are daemons, and its own, so neither a fork nor a hung disk harms others."""
    results: list[R | None] = [None] * len(items)
    errors: list[Exception] = []
    left = iter(range(len(items)))

    def work() -> None:
        for number in left:
            try:
                results[number] = call(items[number])
            except Exception as error:
                errors.append(error)
            if errors:
                return

    threads: list[threading.Thread] = []
    while len(threads) < _MOST_THREADS - 1 and operator.length_hint(left) > 1:
        thread = threading.Thread(target=work, name="tokenreel-read", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the process may have no more
            break
        threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return cast(list[R], results)
