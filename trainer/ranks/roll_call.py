"""Checks that every rank has come to a collective call, before any of them makes it.

A collective that one rank skips hangs the others without a word, or meets that rank's next
all-reduce. This goes through torch.distributed's store, so it can give up, name the ranks that are
missing, and leave the process group as it was.

The store outlives a restart of the job. So the first rank opens each roll call under a new random
name, and only answers under that name count.
"""

import logging
import os
import time
from typing import Any

from tokenreel.errors import UnavailableError
from tokenreel.stream.select.share import Share
from tokenreel.wording import listed

log = logging.getLogger("tokenreel")

_ALL_PRESENT = "all"
_QUIET_SECONDS = 10
_GRACE_SECONDS = 10  # for the first rank to say who is missing, so that not all need look
_LONGEST_PAUSE = 0.25


def roll_call(store: Any, member: Share, purpose: str, timeout: float) -> None:
    """Wait until all members have called this with the same `purpose`, such as "call amend()"."""
    roll = _Roll(store, member, purpose)
    started = time.monotonic()
    spoken = False
    while not (outcome := roll.outcome()):
        waited = time.monotonic() - started
        if waited > timeout + (0 if roll.reports else _GRACE_SECONDS):
            outcome = roll.give_up()
            break
        if roll.reports and not spoken and waited > min(_QUIET_SECONDS, timeout / 2):
            log.warning("waiting for rank %s to %s", roll.missing(), purpose)
            spoken = True
        time.sleep(min(0.001 + waited / 10, _LONGEST_PAUSE))
    if outcome != _ALL_PRESENT:
        raise UnavailableError(
            f"rank {outcome} did not {purpose} within {timeout:g} s. Every rank must, at the same "
            "step. If that rank is only slow, raise the loader's `timeout`."
        )


class _Roll:
    """One rank's part in a roll call."""

    def __init__(self, store: Any, member: Share, purpose: str) -> None:
        self._store = store
        self._member = member
        self._latest = f"tokenreel/{purpose}"  # holds the name of the latest roll call
        self._name = ""  # of the one that this rank has answered
        if member.rank == 0:
            store.set(self._latest, os.urandom(8).hex())

    @property
    def reports(self) -> bool:
        """The first rank says who is missing. While it is missing itself, all do."""
        return self._member.rank == 0 or not self._name

    def outcome(self) -> str:
        """Empty while the roll call is open."""
        latest = self._read(self._latest)  # first, so that a later one hides no outcome
        if self._name and (outcome := self._read(self._key("outcome"))):
            return outcome
        if latest and latest != self._name and not self._read(f"{latest}/outcome"):
            self._answer(latest)
        everyone = self._member.world_size
        if self._member.rank == 0 and self._store.add(self._key("answers"), 0) == everyone:
            return self._close(_ALL_PRESENT)
        return ""

    def missing(self) -> str:
        if not self._name:
            return "0"
        ranks = range(self._member.world_size)
        absent = (rank for rank in ranks if not self._store.check([self._key(rank)]))
        return listed(map(str, absent)) or "0"

    def give_up(self) -> str:
        return self._close(self.missing()) if self._name else self.missing()

    def _answer(self, name: str) -> None:
        self._name = name
        if self._store.add(self._key(self._member.rank), 1) == 1:  # not again after a Ctrl-C
            self._store.add(self._key("answers"), 1)

    def _close(self, outcome: str) -> str:
        """Of several that do so, the first decides."""
        return str(self._store.compare_set(self._key("outcome"), "", outcome).decode())

    def _read(self, key: str) -> str:
        return str(self._store.get(key).decode()) if self._store.check([key]) else ""

    def _key(self, part: object) -> str:
        return f"{self._name}/{part}"
