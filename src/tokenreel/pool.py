"""Worker processes that leave nothing behind.

`multiprocessing` runs the caller's main script again in each child, and after kill -9 it leaves
semaphores and orphans. These workers are plain subprocesses on a private pipe. Each exits when its
parent does, and one that dies is replaced and its task run again.
"""

import contextlib
import gc
import importlib
import math
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from tokenreel.errors import BuildError, TokenreelError

T = TypeVar("T")

_ATTEMPTS, _MOST_EARLY = 3, 4
# One process for each core already; library thread pools would only compete.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_early: list[subprocess.Popen[bytes]] = []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())  # a container's CPU limit
        cores = min(cores, math.ceil(quota / period))
    return cores


class Pool:
    """Runs idempotent, picklable tasks. Processes start as tasks need them."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="tokenreel-pool")
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._threads.submit(self._run, pickle.dumps((function, arguments)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError), process:  # closes its pipes and waits
                pass

    def _run(self, task: bytes) -> Any:
        for _ in range(_ATTEMPTS):
            try:
                process = self._idle.get_nowait()
            except queue.Empty:
                process = self._start()
            assert process.stdin
            assert process.stdout
            try:
                process.stdin.write(task)
                process.stdin.flush()
                result, error = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                process.kill()
                continue
            self._idle.put(process)
            if error:
                raise error
            return result
        raise BuildError(
            f"a worker process died {_ATTEMPTS} times on one task (exit status {process.wait()}). "
            "If memory ran out, use fewer workers; the same command carries on."
        )

    def _start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise BuildError("the workers were stopped.")
            process = _early.pop() if _early else start_child("tokenreel.pool")
            self._processes.append(process)
            return process


def start_early(workers: int | None, *modules: str) -> None:
    """Have the next pool's first workers import these while this process does its own imports."""
    count = min(workers or usable_cores(), _MOST_EARLY)
    _early.extend(start_child("tokenreel.pool", arguments=modules) for _ in range(count))


def exit_with_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def start_child(
    module: str, inherit: Sequence[int] = (), arguments: Sequence[str] = ()
) -> subprocess.Popen[bytes]:
    """Run a module on pipes. Its first argument is for `exit_with_parent`."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(os.getpid()), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
        pass_fds=inherit,
        process_group=0,  # Ctrl-C is the parent's to handle
    )


def _work() -> None:
    exit_with_parent(int(sys.argv[1]))
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library that prints must not corrupt the replies
    gc.set_threshold(100_000)  # tasks make many objects, and few cycles
    with contextlib.suppress(ImportError):  # the task that needs it will say so
        for module in sys.argv[2:]:
            importlib.import_module(module)
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            reply: tuple[Any, Exception | None]
            try:
                reply = function(*arguments), None
            except (TokenreelError, OSError) as error:
                reply = None, error
            except Exception:
                reply = None, RuntimeError(f"a worker failed:\n{traceback.format_exc()}")
            pickle.dump(reply, replies)
            replies.flush()
    os._exit(0)


if __name__ == "__main__":
    _work()
