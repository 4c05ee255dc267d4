"""How a running build tells others what it is doing."""

import threading
from typing import Protocol

from tokenreel.values import Value


class Progress(Value, frozen=True):
    tokens: int = 0  # committed, and so ready to train on
    expected_tokens: int = 0  # 0 until there is an estimate
    tokens_per_second: float = 0.0
    seconds_left: float | None = None


class Observer(Protocol):
    def progress(self, progress: Progress) -> None:
        """First called once the dataset can be opened."""

    def note(self, message: str) -> None:
        """A warning, or a skipped record."""


class Stopped(Exception):
    """The build was asked to stop."""


class Control:
    """Stops a build from another thread."""

    def __init__(self) -> None:
        self._stop = threading.Event()
        self.cancelled = False

    def cancel(self) -> None:
        """Stop, and tell readers that nothing more is coming."""
        self.cancelled = True
        self._stop.set()

    def suspend(self) -> None:
        """Stop, leaving readers to wait for the build to be taken up again."""
        self._stop.set()

    def check(self, pause: float = 0) -> None:
        if self._stop.wait(pause):
            raise Stopped
