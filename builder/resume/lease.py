"""Tells a second builder whether the first is alive. Safety never depends on the answer."""

import contextlib
import fcntl
import itertools
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from tokenreel.builder.progress import Progress
from tokenreel.store.beats import holds_its_lock, lease_seconds
from tokenreel.store.writer import STAGING
from tokenreel.threads import repeating
from tokenreel.values import Value

_BEAT_SECONDS = 0.25


class Beat(Value, frozen=True):
    host: str
    process: int
    count: int
    locked: bool
    progress: Progress


@contextlib.contextmanager
def heartbeat(staging: Path, progress: Callable[[], Progress]) -> Iterator[None]:
    counts = itertools.count()

    def beat() -> None:
        with contextlib.suppress(OSError):  # the disk is full, or the folder has been taken
            value = Beat(socket.gethostname(), os.getpid(), next(counts), locked, progress())
            (staging / "beat.part").write_bytes(msgspec.json.encode(value))
            (staging / "beat.part").replace(staging / "beat")

    with (staging / "lock").open("wb") as lock:
        locked = _lock(lock.fileno())
        beat()
        with repeating(beat, lambda: _BEAT_SECONDS):
            yield


class Watcher:
    """Remembers when each writer's beat last changed, by this process's own clock."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._seen: dict[Path, tuple[int, float]] = {}

    def live_writer(self, last_record: int) -> Beat | None:
        for folder in self._root.glob("staging/*"):
            match = STAGING.fullmatch(folder.name)
            if match and int(match[1]) <= last_record and (beat := self._alive(folder)):
                return beat
        return None

    def _alive(self, folder: Path) -> Beat | None:
        try:
            beat = msgspec.json.decode((folder / "beat").read_bytes(), type=Beat)
            if holds_its_lock(folder, beat.host, beat.locked) is False:
                return None
        except (OSError, msgspec.DecodeError):
            return None
        if self._seen.get(folder, (None,))[0] != beat.count:
            self._seen[folder] = beat.count, time.monotonic()
        return beat if time.monotonic() - self._seen[folder][1] < lease_seconds() else None


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
