"""Whether a dataset's builder lives. No safety depends on the answer.

A builder keeps rewriting a file in its staging folder, and another in any copy that it saves.
"""

import contextlib
import datetime
import fcntl
import os
import socket
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tokenreel.errors import TokenreelError
from tokenreel.store.remote.bucket import HASTY, Bucket
from tokenreel.store.remote.places import Folder, Place
from tokenreel.store.snapshot import Info, Snapshot
from tokenreel.store.watch import Watched

COPY_BEAT = "manifest/beat"  # holds the time, in seconds since 1970


class _Progress(msgspec.Struct):
    expected_tokens: int = 0


class _Staged(msgspec.Struct):
    """As much of a builder's own beat as others need."""

    host: str
    locked: bool
    progress: _Progress


class LatestBeat(NamedTuple):
    time: float
    alive: bool
    expected_tokens: int = 0


def lease_seconds() -> float:
    """How long a silent writer keeps the dataset."""
    return float(os.environ.get("TOKENREEL_LEASE_SECONDS", 30))


def holds_its_lock(folder: Path, host: str, locked: bool) -> bool | None:
    """A lock proves life or death at once, but only on the builder's own host. Else None."""
    if not locked or host != socket.gethostname():
        return None
    with (folder / "lock").open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def latest_beat(place: Place) -> LatestBeat | None:
    beats = [_beat_of_copy(place)]
    if isinstance(place, Folder):
        with Watched(place.path):
            beats += map(_staged_beat, place.path.glob("staging/*"))
    return max(filter(None, beats), key=lambda beat: (beat.alive, beat.time), default=None)


def beat_of(snapshot: Snapshot) -> LatestBeat | None:
    url = getattr(snapshot.elsewhere, "url", None)
    return latest_beat(Bucket(url, HASTY) if url else Folder(snapshot.root))


def current_info(snapshot: Snapshot) -> Info:
    """As `snapshot.info`, but it tells a killed build from a live one, and how to carry on."""
    info = snapshot.info
    if info.status == "complete":
        return info
    if info.status == "building":
        beat = beat_of(snapshot)
        if (beat and beat.alive) or snapshot.refreshed().version != snapshot.version:
            return info
        info = replace(info, status="stopped", error=_last_seen(info, beat))
    command = snapshot.header.builds[-1].note("command")
    return replace(info, error=f"{info.error}\nTo carry on: {command}") if command else info


def _last_seen(info: Info, beat: LatestBeat | None) -> str:
    text = f"no builder is at work on it. It had got to {info.tokens:,} tokens"
    if beat and beat.expected_tokens > info.tokens:
        text += f" of about {beat.expected_tokens:,}"
    if beat:
        text += f" at {datetime.datetime.fromtimestamp(beat.time, datetime.UTC):%F %R} UTC"
    return f"{text}."


def _staged_beat(folder: Path) -> LatestBeat | None:
    try:
        beat = msgspec.json.decode((folder / "beat").read_bytes(), type=_Staged)
        written = (folder / "beat").stat().st_mtime
        locked = holds_its_lock(folder, beat.host, beat.locked)
    except (OSError, msgspec.DecodeError):
        return None
    alive = _is_recent(written) if locked is None else locked
    return LatestBeat(written, alive, beat.progress.expected_tokens)


def _beat_of_copy(place: Place) -> LatestBeat | None:
    with contextlib.suppress(OSError, ValueError, TokenreelError):
        if isinstance(place, Folder):
            written = int((place.path / COPY_BEAT).read_bytes()[:10])
        else:
            written = int(place.read(COPY_BEAT, 0, 10))
        return LatestBeat(written, _is_recent(written))
    return None


def _is_recent(written: float) -> bool:
    return time.time() - written < lease_seconds()
