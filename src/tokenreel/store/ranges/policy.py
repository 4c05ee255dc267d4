"""What a server lets a dataset's files be."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from tokenreel.errors import AccessError, DataError
from tokenreel.store.manifest import File
from tokenreel.store.ranges.stored import StoredFile
from tokenreel.store.remote.cache import Cache
from tokenreel.store.watch import Watched

T = TypeVar("T")


class Elsewhere(Protocol):
    """Has the files of a dataset whose manifest alone is on a disk."""

    root: Path  # the folder that mirrors its manifest

    @property
    def url(self) -> str: ...

    @property
    def cache(self) -> Cache: ...

    def relative(self, path: str) -> "Elsewhere":
        """The dataset at a path from this one."""

    def read(self, read_manifest: Callable[[], T]) -> T: ...

    def whole(self, file: File) -> StoredFile:
        """Tokens or ends that have no checksums."""

    def ranged(self, file: File, kind_size: int | None) -> StoredFile:
        """`kind_size` is the size of all such files together, if they may be worth keeping."""


class FilePolicy(NamedTuple):
    """Where a dataset's files may be, and how far they are believed."""

    within: tuple[Path, ...] = ()  # if any: no link or import may lead out of these folders
    hash_first: bool = False  # check a file's sha256 before its first use
    elsewhere: Elsewhere | None = None

    def check_inside(self, path: str | Path, imported: bool = False) -> None:
        with Watched(path):
            real = Path(os.path.realpath(path))
        if not self.within or any(map(real.is_relative_to, self.within)):
            return
        if imported:
            raise AccessError(
                f"this dataset's tokens are in {path}, outside the server's root. Have the "
                "operator add an --allow for that folder."
            )
        raise DataError(
            f"{path} leads out of the server's root by a symbolic link. Put the file itself "
            "there, or have the operator add an --allow."
        )
