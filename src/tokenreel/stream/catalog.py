"""Datasets by name, kept up to date as they grow."""

import threading
from collections.abc import Callable
from pathlib import Path

from tokenreel.store.snapshot import Snapshot


def local_folder(name: str) -> Path:
    return Path(name).expanduser().absolute()


class Catalog:
    def __init__(self, locate: Callable[[str], Path] = local_folder) -> None:
        self._locate = locate
        self._snapshots: dict[Path, Snapshot] = {}
        self._locks: dict[Path, threading.Lock] = {}

    def open(self, name: str) -> Snapshot:
        """The dataset as it is now. When nothing has changed, this costs two system calls."""
        root = self._locate(name)
        with self._locks.setdefault(root, threading.Lock()):
            known = self._snapshots.pop(root, None)
            self._snapshots[root] = known.refreshed() if known else Snapshot.open(root)
            return self._snapshots[root]
