"""Threads that never hold up the exit, as `ThreadPoolExecutor`'s would on a hung disk.

Their calls see the context variables of the thread that gave them.
"""

import contextlib
import contextvars
import functools
import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from tokenreel.errors import Busy

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 2
_MOST_IN_BACKGROUND = 256


class Threads:
    """Up to `most` threads, which come with the work and go with it.

    >>> Threads(2).submit(pow, 2, 5).result()
    32
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._count = 0
        self._idle = 0

    def submit(self, call: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        job = functools.partial(contextvars.copy_context().run, call, *arguments)
        with self._changed:
            if self._idle <= len(self._jobs) and self._count < self._most:
                self._count += _start(self._work) is not None
            if not self._count:
                raise Busy("the process cannot start a thread. Raise the limit of `ulimit -u`.")
            self._jobs.append((future, job))
            self._changed.notify()
        return future

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS)
            self._idle -= 1
            if not self._jobs:
                self._count -= 1
                return False
            future, job = self._jobs.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
        return True


def in_background(call: Callable[..., T], *arguments: Any) -> Future[T]:
    return _background(os.getpid()).submit(call, *arguments)


@functools.cache
def _background(process: int) -> Threads:
    return Threads(_MOST_IN_BACKGROUND)


def on_threads(call: Callable[[T], R], items: Sequence[T], most: int) -> list[R]:
    """Like `list(map(call, items))`, on this thread and others. It stops at the first error."""
    results: list[R | None] = [None] * len(items)
    errors: list[BaseException] = []
    left = iter(range(len(items)))

    def work() -> None:
        for number in left:
            try:
                results[number] = call(items[number])
            except BaseException as error:
                errors.append(error)
            if errors:
                return

    threads: list[threading.Thread] = []
    while len(threads) < most - 1 and operator.length_hint(left) > 1:
        if not (thread := _start(functools.partial(contextvars.copy_context().run, work))):
            break
        threads.append(thread)
    work()
    if not any(isinstance(error, KeyboardInterrupt) for error in errors):
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
    return cast(list[R], results)


def _start(work: Callable[[], None]) -> threading.Thread | None:
    """None if the process may have no more."""
    thread = threading.Thread(target=work, name="tokenreel", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


@contextlib.contextmanager
def repeating(action: Callable[[], object], pause: Callable[[], float]) -> Iterator[None]:
    """A thread that pauses and then acts, again and again, until the block ends."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause()):
            action()

    thread = threading.Thread(target=repeat, name=f"tokenreel-{action.__name__}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
