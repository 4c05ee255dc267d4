"""Datasets by name, kept up to date as they grow."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from tokenreel.store.ranges.local import release_files
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.snapshot import Snapshot


class Catalog:
    """Opens datasets by name. Without `locate`, that is a path from the present working folder."""

    def __init__(
        self, locate: Callable[[str], Path] | None = None, policy: FilePolicy | None = None
    ) -> None:
        base = Path() if locate else Path.cwd()
        self._by_path = not locate
        self._locate = locate or (lambda name: base / os.path.expanduser(name))
        self._policy = policy or FilePolicy()
        self._snapshots: dict[Path, Snapshot] = {}
        self._locks: dict[Path, threading.Lock] = {}

    def forget_deleted(self) -> None:
        """Let go of deleted datasets, whose open files would keep their disk space in use."""
        for root in list(self._snapshots):
            if not os.path.isdir(root / "manifest"):
                self._snapshots.pop(root, None)
                release_files()

    def beside(self, dataset: str, other: str) -> str:
        """The name that `other` would have if its folder were next to that of `dataset`."""
        last = Path(other).name
        if not self._by_path:
            return last
        return str(Path(os.path.abspath(self._locate(dataset))).parent / last)

    def open(self, name: str) -> Snapshot:
        """The dataset as it is now. When nothing has changed, this costs two system calls."""
        root = self._locate(name)
        with self._locks.setdefault(root, threading.Lock()):
            known = self._snapshots.get(root)
            self._snapshots[root] = snapshot = (
                known.refreshed() if known else Snapshot.open(root, self._policy)
            )
            return snapshot
