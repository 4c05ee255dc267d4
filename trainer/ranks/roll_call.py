"""Checks that every rank has come to a collective call, before any of them makes it.

A collective that one rank skips hangs the others without a word, or meets that rank's next
all-reduce. This goes through torch.distributed's store, so it can give up, name the ranks that are
missing, and leave the process group as it was.
"""

import logging
import time
from typing import Any

from tokenreel.errors import UnavailableError
from tokenreel.stream.select.share import Share
from tokenreel.wording import listed

log = logging.getLogger("tokenreel")

_ALL_PRESENT = b"all"
_QUIET_SECONDS = 10
_GRACE_SECONDS = 10  # for the first to come to say who is missing, so that not all need look
_LONGEST_PAUSE = 0.25


def roll_call(store: Any, member: Share, purpose: str, timeout: float) -> None:
    """Wait until all members have called this with the same `purpose`, such as "call amend()"."""
    meeting = _Meeting(store, member.world_size, purpose)
    arrivals = meeting.arrive(member.rank)
    if arrivals == member.world_size:
        meeting.close(_ALL_PRESENT)
    first = arrivals == 1
    started = time.monotonic()
    speak_at = min(_QUIET_SECONDS, timeout / 2) if first else None
    while not meeting.closed():
        waited = time.monotonic() - started
        if waited > (timeout if first else timeout + _GRACE_SECONDS):
            meeting.close(meeting.missing().encode() or _ALL_PRESENT)
        elif speak_at is not None and waited > speak_at:
            log.warning("waiting for rank %s to %s", meeting.missing(), purpose)
            speak_at = None
        time.sleep(min(0.001 + waited / 10, _LONGEST_PAUSE))
    if (outcome := meeting.outcome()) != _ALL_PRESENT:
        raise UnavailableError(
            f"rank {outcome.decode()} did not {purpose} within {timeout:g} s. Every rank must, at "
            "the same step. If that rank is only slow, raise the loader's `timeout`."
        )


class _Meeting:
    """The roll call that is open now. Whoever closes it opens the next."""

    def __init__(self, store: Any, size: int, purpose: str) -> None:
        self._store = store
        self._size = size
        self._counter = f"tokenreel/{purpose}"
        self._number = store.add(self._counter, 0)

    def arrive(self, rank: int) -> int:
        """Gives how many have."""
        self._store.set(self._key(rank), "here")
        return int(self._store.add(self._key("arrivals"), 1))

    def missing(self) -> str:
        ranks = range(self._size)
        return listed(str(rank) for rank in ranks if not self._store.check([self._key(rank)]))

    def close(self, outcome: bytes) -> None:
        """Of several that do so, the first decides."""
        self._store.compare_set(self._counter, str(self._number), str(self._number + 1))
        self._store.compare_set(self._key("outcome"), "", outcome)

    def closed(self) -> bool:
        return bool(self._store.check([self._key("outcome")]))

    def outcome(self) -> bytes:
        return bytes(self._store.get(self._key("outcome")))

    def _key(self, name: object) -> str:
        return f"{self._counter}/{self._number}/{name}"
