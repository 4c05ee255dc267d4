"""A read-only FUSE mount of a folder, in which every call takes a while, as on a network.

    slow_mount.py FOLDER MOUNT_POINT SECONDS

It has `direct_io`, so the kernel caches no content, and refuses to map its files.
"""

import os
import sys
import time

import fuse

folder, mount_point, seconds = sys.argv[1:]


class Slow(fuse.Operations):
    use_ns = True

    def __call__(self, operation, path, *arguments):
        if operation in ("getattr", "readdir", "open", "read"):
            time.sleep(float(seconds))
        return super().__call__(operation, folder + path, *arguments)

    def getattr(self, path, descriptor=None):
        stat = os.lstat(path)
        return {key: getattr(stat, key) for key in ("st_mode", "st_size", "st_nlink")}

    def readdir(self, path, descriptor):
        return [".", "..", *os.listdir(path)]

    def open(self, path, flags):
        return os.open(path, os.O_RDONLY)

    def read(self, path, size, offset, descriptor):
        return os.pread(descriptor, size, offset)

    def release(self, path, descriptor):
        os.close(descriptor)


fuse.FUSE(Slow(), mount_point, foreground=True, ro=True, direct_io=True, attr_timeout=60)
