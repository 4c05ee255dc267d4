"""Derives the indexes that are missing. Processes that share a cache share that work."""

import contextlib
import functools
import os
import random
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenreel.pool import Pool, usable_cores
from tokenreel.store.cached import claim
from tokenreel.store.indexes.file import INLINE_BYTES, Derivation
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.watch import working
from tokenreel.threads import on_threads

_PATIENCE = 10  # seconds with no progress from other processes, which may be frozen
_POLL_SECONDS = 0.05
_BEAT = "progress"
_SPARE_THREADS = 8  # these read the next shards' ends while the cores are busy


def headers_of(wanted: Sequence[Derivation]) -> list[bytes]:
    """The header of each, from the cache or newly derived."""
    cached = in_flight(Derivation.cached_header, wanted)
    found = {one.path: header for one, header in zip(wanted, cached, strict=True) if header}
    missing = list({one.path: one for one in wanted if one.path not in found}.values())
    if sum(one.ends.size for one in missing) <= INLINE_BYTES:
        found |= dict(in_flight(lambda one: (one.path, one.header_in(one.derive()[0])), missing))
    else:
        with working(f"deriving the indexes of {len(missing):,} shards"):
            found |= _derive_together(missing)
    return [found[one.path] for one in wanted]


def _derive_together(missing: list[Derivation]) -> dict[str, bytes]:
    """Each core of a machine gets one worker, from whichever process claims it first."""
    random.Random().shuffle(missing)  # so that machines seldom want the same one
    found = {}
    progressed = time.monotonic()
    seen = None
    while missing:
        if (beat := _last_beat(missing[0])) != seen:
            seen = beat
            progressed = time.monotonic()
        if header := missing[-1].cached_header():
            found[missing.pop().path] = header
            progressed = time.monotonic()
            continue
        alone = time.monotonic() > progressed + _PATIENCE
        with _free_cores(Path(missing[0].deriver.folder)) as cores:
            if cores or alone:
                with Pool(cores or 1) as pool:
                    derive = functools.partial(_derive_unless_claimed, pool=pool, regardless=alone)
                    headers = on_threads(derive, missing, pool.workers + _SPARE_THREADS)
                done = {one.path: got for one, got in zip(missing, headers, strict=True) if got}
                found |= done
                missing = [one for one in missing if one.path not in done]
                if done:
                    progressed = time.monotonic()
                    continue
        time.sleep(_POLL_SECONDS)
    return found


@contextlib.contextmanager
def _free_cores(folder: Path) -> Iterator[int]:
    """Claim those of this process's cores that no other is deriving on."""
    own = os.sched_getaffinity(0) if sys.platform == "linux" else range(usable_cores())
    cores = sorted(own)[: usable_cores()]
    with contextlib.ExitStack() as stack:
        claims = (claim(folder / f"{socket.gethostname()}-core{core}") for core in cores)
        yield sum(map(stack.enter_context, claims))


def _derive_unless_claimed(one: Derivation, pool: Pool, regardless: bool) -> bytes | None:
    if header := one.cached_header():
        return header
    with claim(Path(one.path)) as claimed:
        if not (claimed or regardless):
            return None
        header = one.cached_header() or one.header_in(one.derive(pool)[0])
    with contextlib.suppress(OSError):
        Path(one.deriver.folder, _BEAT).touch()
    return header


def _last_beat(one: Derivation) -> int:
    """It changes whenever any process has derived an index of this kind."""
    with contextlib.suppress(OSError):
        return Path(one.deriver.folder, _BEAT).stat().st_mtime_ns
    return 0


def ensure_cached(wanted: Sequence[Derivation]) -> bool:
    """Derive those that are missing or damaged. False if the cache does not take them."""
    return all(one.is_whole() or one.derive()[1] for one in wanted)
