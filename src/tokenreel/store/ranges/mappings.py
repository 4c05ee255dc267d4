"""Read-only file mappings: a bounded cache of them, and reading them without the interpreter.

Python's `mmap` keeps a file descriptor open for each mapping, and a process is often allowed only
1,024. These call the C library and close the file at once.
"""

import ctypes
import functools
import mmap
import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints

# Page tables take up to 1/512 of what is mapped, so this keeps them to 32 MiB.
MOST_MAPPED = 2**34
LEAST_COUNTED = 2**19  # for each file, so that there are half of Linux's vm.max_map_count at most
_RENEW_SECONDS = 60
_MOST_SPANS = 1024  # in one system call
_LARGEST_HINT = 2**17  # the kernel cuts a longer one down to the disk's read-ahead size

_pointer, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = _pointer
_libc.mmap.argtypes = [_pointer, _size, _int, _int, _int, ctypes.c_int64]
_libc.munmap.argtypes = [_pointer, _size]
_libc.madvise.argtypes = [_pointer, _size, _int]
_copy: Any = getattr(_libc, "process_vm_writev", None)
if _copy:
    _copy.restype = ctypes.c_ssize_t
    _copy.argtypes = [_int, _pointer, _size, _pointer, _size, _size]


class Mapping:
    """`size` bytes of a file, from `offset` on, at `address` until this is gone."""

    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        self._unmap = None
        before = offset % mmap.PAGESIZE
        size += before
        start = _libc.mmap(
            None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), offset - before
        )
        if start == _pointer(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._unmap = functools.partial(_libc.munmap, start, size)
        self.address: int = start + before
        self._unannounced = size - before
        _libc.madvise(start, size, mmap.MADV_RANDOM)  # or a fault reads far more than its row

    def will_need_all(self) -> None:
        """Only the first call does anything."""
        if size := self._unannounced:
            self._unannounced = 0
            will_need(np.array([self.address]), np.array([size]))

    def __del__(self) -> None:
        if self._unmap:
            self._unmap()


class Mappings:
    """The mappings of a process. When it is full, it starts afresh at most once a minute."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._renewed = -float(_RENEW_SECONDS)
        self._held: dict[Hashable, Mapping | None] = {}
        self._size = 0

    def get(
        self, key: Hashable, open: Callable[[], BinaryIO], offset: int, size: int
    ) -> Mapping | None:
        """None if there is no room for it, or if the system will not map it."""
        held = self._held
        if key not in held and self._reserve(max(size, LEAST_COUNTED)):
            with open() as file:
                try:
                    held[key] = Mapping(file, offset, size)
                except OSError:
                    held[key] = None
        return held.get(key)

    def clear(self) -> None:
        old, self._held = self._held, {}
        old.clear()  # a stuck call to `get`, or its error's traceback, may still refer to it
        self._size = 0

    def _reserve(self, size: int) -> bool:
        with self._lock:
            if self._size + size <= MOST_MAPPED:
                self._size += size
                return True
            if time.monotonic() > self._renewed + _RENEW_SECONDS:
                self._renewed = time.monotonic()
                self.clear()
            return False


mappings = Mappings()


def gather(spans: Ints, into: NDArray[np.uint8]) -> bool:
    """Copy spans of memory, each an address and a size, end to end. False if some cannot be read.

    The kernel copies them. Other threads then run while it waits for the disk, and a file that was
    cut gives an error in place of a fatal SIGBUS.
    """
    target = into.ctypes.data
    for first in range(0, len(spans), _MOST_SPANS):
        some = spans[first : first + _MOST_SPANS]
        size = int(some[:, 1].sum())
        place = (ctypes.c_int64 * 2)(target, size)
        if _copy(os.getpid(), some.ctypes.data, len(some), place, 1, 0) != size:
            return False
        target += size
    return True


@functools.cache
def can_gather() -> bool:
    """Only Linux can, and a sandbox may forbid it."""
    byte = np.ones(1, np.uint8)
    return bool(_copy) and gather(np.array([[byte.ctypes.data, 1]]), np.empty_like(byte))


def keep_freed_memory() -> None:
    """Have glibc reuse message-sized blocks. Faulting each in afresh takes a third of the time."""
    if mallopt := getattr(_libc, "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 64 * 2**20)
        mallopt(mmap_threshold, 16 * 2**20)


def will_need(addresses: Ints, sizes: Ints) -> None:
    """Have the kernel start reading spans of mapped memory, and return without waiting."""
    order = np.argsort(addresses)
    starts = addresses[order] & -mmap.PAGESIZE
    stops = np.maximum.accumulate((addresses + sizes)[order])
    apart = np.flatnonzero(starts[1:] > stops[:-1])  # neighbours become one larger read
    firsts, lasts = starts[np.append(0, apart + 1)], stops[np.append(apart, -1)]
    for start, stop in zip(firsts.tolist(), lasts.tolist(), strict=True):
        for address in range(start, stop, _LARGEST_HINT):
            _libc.madvise(address, min(stop - address, _LARGEST_HINT), mmap.MADV_WILLNEED)
