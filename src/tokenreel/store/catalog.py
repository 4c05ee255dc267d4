"""Datasets by name, kept up to date as they grow."""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tokenreel.store.ranges.local import release_files
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.remote.cache import own_cache
from tokenreel.store.snapshot import Snapshot

if TYPE_CHECKING:
    from tokenreel.store.remote.dataset import RemoteDataset

Locate = Callable[[str], "Path | RemoteDataset"]


class Catalog:
    """Opens datasets by name. Without `locate`, that is a URL, or a path from the working folder.

    `policy` is for those on a disk.
    """

    def __init__(self, locate: Locate | None = None, policy: FilePolicy | None = None) -> None:
        self._by_path = not locate
        self._locate = locate or functools.cache(functools.partial(_at, Path.cwd()))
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
        if isinstance(home := self._locate(dataset), Path):
            return str(Path(os.path.abspath(home)).parent / last)
        return f"{dataset.rstrip('/').rpartition('/')[0]}/{last}"

    def open(self, name: str) -> Snapshot:
        """The dataset as it is now. When nothing has changed, this costs two system calls."""
        if isinstance(home := self._locate(name), Path):
            return self._open(home, self._policy)
        return home.read(functools.partial(self._open, home.root, FilePolicy(elsewhere=home)))

    def _open(self, root: Path, policy: FilePolicy) -> Snapshot:
        with self._locks.setdefault(root, threading.Lock()):
            known = self._snapshots.get(root)
            snapshot = known.refreshed() if known else Snapshot.open(root, policy)
            self._snapshots[root] = snapshot
            return snapshot


def _at(base: Path, name: str) -> "Path | RemoteDataset":
    if "://" not in name:
        return base / os.path.expanduser(name)
    from tokenreel.store.remote.dataset import RemoteDataset

    return RemoteDataset(name, own_cache())
