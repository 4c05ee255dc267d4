"""The folder of datasets that a server offers."""

import os
from collections.abc import Sequence
from pathlib import Path

from tokenreel.errors import NotFoundError, UsageError
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.records import record_numbers
from tokenreel.store.watch import Watched
from tokenreel.values import NAME, check_name
from tokenreel.wording import suggest


class Root:
    """A local folder, each of whose subfolders may be a dataset."""

    reading_threads = 8  # for each dataset; they mostly wait for the disk

    def __init__(self, path: Path, allowed: Sequence[Path], hash_first: bool) -> None:
        self.path = path.resolve()
        self.policy = FilePolicy((self.path, *(folder.resolve() for folder in allowed)), hash_first)
        if not self.path.is_dir():
            raise NotFoundError(f"there is no folder {path}. Name the one that holds the datasets.")
        if record_numbers(self.path):
            raise UsageError(
                f"{path} is itself a dataset. Serve the folder above it, and ask for the dataset "
                f"{self.path.name!r}."
            )

    def names(self) -> list[str]:
        with Watched(self.path):
            names = list(filter(NAME.fullmatch, os.listdir(self.path)))
        return sorted(
            name for name in names if self._holds(name) and record_numbers(self.path / name)
        )

    def locate(self, name: str) -> Path:
        if not name:
            raise UsageError(f"the request names no dataset. {suggest('', self.names())}")
        check_name(name, "dataset")
        if not self._holds(name):
            raise NotFoundError(
                f"this server has no dataset {name!r}. {suggest(name, self.names())}"
            )
        return self.path / name

    def _holds(self, name: str) -> bool:
        folder = self.path / name / "manifest"
        try:
            with Watched(folder):
                return (
                    folder.resolve().is_relative_to(self.path)
                    and os.access(folder, os.R_OK | os.X_OK)
                    and folder.is_dir()
                )
        except (OSError, RuntimeError):  # unreadable, or a loop of links
            return False
