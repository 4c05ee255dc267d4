"""Lets the processes that share a port see each other's streams and metrics."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Sequence
from typing import Any

import msgspec


class Board:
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
        posts = []
        for index, descriptor in enumerate(self._descriptors):
            if index != self._own:
                with self._lock:
                    fcntl.lockf(descriptor, fcntl.LOCK_SH)
                    data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
                    fcntl.lockf(descriptor, fcntl.LOCK_UN)
                with contextlib.suppress(msgspec.DecodeError):  # it is starting, or was killed
                    posts.append(msgspec.msgpack.decode(data))
        return posts
