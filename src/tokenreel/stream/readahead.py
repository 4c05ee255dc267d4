"""Decides when to tell the kernel about coming rows. While the data is warm, that is pure cost."""

import contextlib
import resource
from collections.abc import Iterator

_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_PATIENCE = 64  # chunks that need no disk, after which the data counts as warm


class Temperature:
    def __init__(self) -> None:
        self._cold_for = 1  # the first chunk is small, and hints show whether it is on disk
        self.announced = 0  # of the next selection's spans, before it began

    @property
    def cold(self) -> bool:
        return self._cold_for > 0

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Around the reading of one chunk."""
        before = _disk_activity()
        yield
        self._cold_for = _PATIENCE if _disk_activity() != before else self._cold_for - 1


def _disk_activity() -> tuple[int, int]:
    usage = resource.getrusage(_THREAD)
    return usage.ru_majflt, usage.ru_inblock
