"""Datasets by name, kept up to date as they grow."""

import threading
from collections.abc import Callable
from pathlib import Path

from tokenreel.store.snapshot import Snapshot


class Catalog:
    """By default a name is a path, from the working folder at the time the catalog was made."""

    def __init__(self, locate: Callable[[str], Path] | None = None) -> None:
        base = Path() if locate else Path.cwd()
        self._locate = locate or (lambda name: base / Path(name).expanduser())
        self._snapshots: dict[Path, Snapshot] = {}
        self._locks: dict[Path, threading.Lock] = {}

    def open(self, name: str) -> Snapshot:
        """The dataset as it is now. When nothing has changed, this costs two system calls."""
        root = self._locate(name)
        with self._locks.setdefault(root, threading.Lock()):
            known = self._snapshots.pop(root, None)
            self._snapshots[root] = known.refreshed() if known else Snapshot.open(root)
            return self._snapshots[root]
