"""Runs several copies of a service on one port, and replaces any that dies."""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable

from tokenreel.errors import UnavailableError
from tokenreel.pool import exit_with_parent, start_child
from tokenreel.wire.logs import event, log_as_json
from tokenreel.wire.serving import Endpoint, Service, bind, bound_address, serve
from tokenreel.wire.worker_stats import WorkerStats


def serve_in_workers(
    make: Callable[[WorkerStats], Service],
    endpoint: Endpoint,
    count: int,
    ready: Callable[[Endpoint], None],
) -> None:
    """`make` must pickle. The kernel deals connections out among the workers."""
    if count == 1:
        serve(make(WorkerStats()), endpoint, ready)
        return
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with contextlib.ExitStack() as stack:

        def reserved(address: str) -> str:
            return bound_address(address, stack.enter_context(bind(address, shared=True)))

        http = endpoint.http and reserved(endpoint.http)
        endpoint = endpoint._replace(listen=reserved(endpoint.listen), http=http, shared=True)
        files = [stack.enter_context(tempfile.TemporaryFile()).fileno() for _ in range(count)]

        def start(index: int) -> subprocess.Popen[bytes]:
            worker = start_child("tokenreel.wire.workers", files)
            assert worker.stdin
            with worker.stdin:
                pickle.dump((make, endpoint, files, index), worker.stdin)
            return worker

        workers = [start(index) for index in range(count)]
        stack.callback(_end, workers)
        if not all(worker.stdout and worker.stdout.readline() for worker in workers):
            raise UnavailableError("a worker could not start. Its error is above.")
        ready(endpoint)
        while not stop.wait(0.2):
            for index, worker in enumerate(workers):
                if worker.poll() is not None:
                    event(
                        "worker died", logging.ERROR, process=worker.pid, status=worker.returncode
                    )
                    workers[index] = start(index)


def _end(workers: list[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.wait()


def _work() -> None:
    exit_with_parent(int(sys.argv[1]))
    log_as_json()
    make, endpoint, files, index = pickle.load(sys.stdin.buffer)
    serve(make(WorkerStats(files, index)), endpoint, lambda _: print(os.getpid(), flush=True))


if __name__ == "__main__":
    _work()
