"""A bounded cache of read-only file mappings.

Python's `mmap` keeps a file descriptor open for each mapping, and a process is often allowed only
1,024. These call the C library and close the file at once.
"""

import ctypes
import functools
import mmap
import os

import numpy as np

from tokenreel.store.files import check_size, unreadable

_MOST_MAPPINGS = 32_768  # half of Linux's usual vm.max_map_count

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_FAILED = ctypes.c_void_p(-1).value


class _Mapping:
    """Owns mapped memory until the last view of it is gone."""

    def __init__(self, address: int, size: int) -> None:
        self._unmap = functools.partial(_libc.munmap, address, size)
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
        }

    def __del__(self) -> None:
        self._unmap()


@functools.lru_cache(maxsize=_MOST_MAPPINGS)
def mapped(path: str, size: int) -> memoryview:
    check_size(path, size)  # reading past the end of a mapped file is fatal
    try:
        with open(path, "rb", buffering=0) as file:
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if address == _FAILED:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise unreadable(path, error) from None
    return np.asarray(_Mapping(address, size)).data
