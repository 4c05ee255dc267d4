"""Lets the processes that share a port see each other's streams and metrics."""

import fcntl
import os
import threading
from collections.abc import Sequence
from typing import Any

import msgspec


class WorkerStats:
    """One nameless file for each process, so nothing is left behind. Alone, there are none."""

    def __init__(self, descriptors: Sequence[int] = (), own: int = 0) -> None:
        self._descriptors, self._own = descriptors, own
        self._lock = threading.Lock()  # file locks exclude only other processes

    @property
    def shared(self) -> bool:
        return bool(self._descriptors)

    def post(self, value: Any) -> None:
        data, descriptor = msgspec.msgpack.encode(value), self._descriptors[self._own]
        with self._lock:
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
            try:
                os.pwrite(descriptor, data, 0)
                os.ftruncate(descriptor, len(data))
            finally:
                fcntl.lockf(descriptor, fcntl.LOCK_UN)

    def others(self) -> list[Any]:
        posts = (self._read(i) for i in range(len(self._descriptors)) if i != self._own)
        return [post for post in posts if post]

    def left_behind(self) -> Any:
        """The last post of the process that this one replaces."""
        return self._read(self._own) if self.shared else {}

    def _read(self, index: int) -> Any:
        descriptor = self._descriptors[index]
        with self._lock:
            fcntl.lockf(descriptor, fcntl.LOCK_SH)
            data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
            fcntl.lockf(descriptor, fcntl.LOCK_UN)
        try:
            return msgspec.msgpack.decode(data)
        except msgspec.DecodeError:  # it is starting, or was killed as it wrote
            return {}
