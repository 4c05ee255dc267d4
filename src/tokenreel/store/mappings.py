"""Read-only file mappings: a bounded cache of them, and reading them without the interpreter.

Python's `mmap` keeps a file descriptor open for each mapping, and a process is often allowed only
1,024. These call the C library and close the file at once.
"""

import ctypes
import errno
import functools
import mmap
import os
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.store.files import unreadable

_MOST_MAPPINGS = 32_768  # half of Linux's usual vm.max_map_count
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
    """Owns mapped memory until it and the last view of it are gone."""

    def __init__(self, file: BinaryIO, size: int, scattered: bool = False) -> None:
        self._unmap = None
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == _pointer(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.address: int = address
        self._unmap = functools.partial(_libc.munmap, address, size)
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
        }
        if scattered:  # otherwise each fault reads far more than the row that it is for
            _libc.madvise(address, size, mmap.MADV_RANDOM)

    def __del__(self) -> None:
        if self._unmap:
            self._unmap()


@functools.lru_cache(maxsize=_MOST_MAPPINGS)
def cached_mapping(path: str, size: int, scattered: bool, stamp: object) -> Mapping:
    """`stamp` tells this file from another that had its name."""
    try:
        with open(path, "rb", buffering=0) as file:
            return Mapping(file, size, scattered)
    except OSError as error:
        raise unreadable(path, error) from None


def gather(addresses: Ints, sizes: Ints) -> NDArray[np.uint8] | None:
    """Copy spans of mapped memory end to end. None means that some could not be read.

    On Linux the kernel copies them. Other threads then run while it waits for the disk, and a file
    that was cut gives an error in place of a fatal SIGBUS.
    """
    global _copy
    out = np.empty(int(sizes.sum()), np.uint8)
    spans, target = np.stack([addresses, sizes], axis=1), out.ctypes.data
    for first in range(0, len(spans), _MOST_SPANS):
        some = spans[first : first + _MOST_SPANS]
        size = int(some[:, 1].sum())
        if _copy:
            into = (ctypes.c_int64 * 2)(target, size)
            copied = _copy(os.getpid(), some.ctypes.data, len(some), into, 1, 0)
            if copied < 0 and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS):
                _copy = None  # a sandbox forbids it
            elif copied != size:
                return None
        if not _copy:
            place = target
            for address, length in some.tolist():
                ctypes.memmove(place, address, length)
                place += length
        target += size
    return out


def gather_is_safe() -> bool:
    """Whether `gather` survives a file that was cut."""
    return bool(_copy)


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
