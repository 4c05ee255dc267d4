"""Chooses between mapped memory and `pread`, unless TOKENREEL_READ_WITH does."""

import contextlib
import functools
import os
import resource

from tokenreel.errors import require
from tokenreel.store.ranges.mappings import MOST_MAPPED, can_gather
from tokenreel.store.ranges.stored import Access
from tokenreel.store.watch import Watched

_VARIABLE = "TOKENREEL_READ_WITH"
# On others, such as Lustre, NFS and FUSE, each page of a mapping may be a round trip.
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "ramfs", "overlay"}


def read_with() -> str:
    chosen = os.environ.get(_VARIABLE) or "auto"
    require(
        chosen in ("auto", "mmap", "pread"),
        f"{_VARIABLE} is {chosen!r}. Use auto, mmap or pread, or leave it unset.",
    )
    return chosen


def access_to(chosen: str, folder: str, dataset_size: int) -> Access:
    """How to read the files in one of a dataset's folders."""
    if chosen == "mmap" and can_gather():
        return Access.MAPPED
    if chosen != "auto" or not is_local(folder):
        return Access.MOUNTED
    return Access.MAPPED if dataset_size <= MOST_MAPPED and _may_map() else Access.DISK


@functools.lru_cache(maxsize=4096)
def is_local(folder: str) -> bool:
    with Watched(folder):
        return _file_system(folder) in _LOCAL


def _may_map() -> bool:
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)  # `ulimit -v`, which mappings eat up
    return address_space == resource.RLIM_INFINITY and can_gather()


def _file_system(folder: str) -> str:
    """The type of the innermost mount that holds a folder."""
    path = os.fsencode(os.path.realpath(folder)).replace(b" ", rb"\040") + b"/"
    longest, found = 0, b""
    with contextlib.suppress(OSError), open("/proc/self/mounts", "rb") as mounts:
        for _, point, kind, *_ in map(bytes.split, mounts):
            if len(point) >= longest and path.startswith(point.rstrip(b"/") + b"/"):
                longest, found = len(point), kind
    return found.decode()
