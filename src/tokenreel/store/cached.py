"""The folder for what can be made again. It is always safe to delete, and to share.

A file there appears by rename and is checksummed. Locks only save work: no result depends on them.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_64_digest

from tokenreel.store.mended import Kind, discard_damaged
from tokenreel.store.watch import Watched

SEAL_SIZE = 8
_POLL_SECONDS = 0.05


def cache_home() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TOKENREEL_CACHE") or Path(caches, "tokenreel"))


def sealed(data: bytes, seed: int) -> bytes:
    """With a checksum at its end. `seed` says what it is of, so that it passes for no other."""
    return data + xxh3_64_digest(data, seed)


def read_sealed(path: Path | str, kind: Kind, seed: int, size: int = -1) -> memoryview | None:
    """What was sealed in a file, or in its first `size` bytes. None if it is missing or damaged."""
    try:
        with Watched(path), open(path, "rb", buffering=0) as file:
            data = memoryview(file.read(size))
    except OSError:
        return None
    content = data[:-SEAL_SIZE]
    if xxh3_64_digest(content, seed) == data[-SEAL_SIZE:]:
        return content
    discard_damaged(kind, path)
    return None


def write_cached(path: Path, data: bytes) -> bool:
    """False if the cache cannot be written to."""
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with Watched(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(data)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def claim(path: Path, seconds: float = 0) -> Iterator[bool]:
    """Hold a lock. False if another has held it for all these seconds; True where none can."""
    lock = path.with_name(f"{path.name}.lock")
    with contextlib.ExitStack() as stack:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            held = _lock(stack.enter_context(lock.open("ab")).fileno(), seconds)
        except OSError:
            held = True
        try:
            yield held
        finally:
            if held:
                with contextlib.suppress(OSError):
                    lock.unlink()


def _lock(descriptor: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
