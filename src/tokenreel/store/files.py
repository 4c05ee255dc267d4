"""Writing files durably, and checking them. A dataset's carry their hash in their name."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tokenreel.errors import DataError
from tokenreel.store.manifest import File

REPAIR = "Restore it from a copy, or rebuild the dataset with --force."


class NewFile:
    """A file being written in `folder`. Once finished it has its final name, but is not synced."""

    def __init__(self, folder: Path, stem: str, suffix: str) -> None:
        self._stem, self._suffix = stem, suffix
        self._path = folder / f"{os.urandom(8).hex()}.part"
        self._file = self._path.open("xb")
        self._hash = hashlib.sha256()

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._hash.update(data)

    def finish(self) -> File:
        with self._file as file:
            size = file.tell()
        sha256 = self._hash.hexdigest()
        name = f"{self._stem}-{sha256[:16]}.{self._suffix}"
        self._path.rename(self._path.with_name(name))
        return File(name, size, sha256)


def write_file(folder: Path, stem: str, suffix: str, data: bytes) -> File:
    file = NewFile(folder, stem, suffix)
    file.write(data)
    return file.finish()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole and durable, or else leaves the old one as it was."""
    draft = path.with_name(f"{path.name}.part")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_checked(root: Path, file: File) -> bytes:
    path = root / file.path
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    if hashlib.sha256(data).hexdigest() != file.sha256:
        raise damaged(path)
    return data


def check_size(path: str | Path, expected: int) -> os.stat_result:
    try:
        stat = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from None
    if stat.st_size != expected:
        raise DataError(f"{path} has {stat.st_size:,} bytes and should have {expected:,}. {REPAIR}")
    return stat


def sha256_of(path: str | Path) -> str:
    try:
        with open(path, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None


def damaged(path: str | Path) -> DataError:
    return DataError(f"{path} is damaged: its sha256 is not the one recorded. {REPAIR}")


def unreadable(path: str | Path, error: OSError) -> DataError:
    return DataError(f"cannot read {path}: {error.strerror}. {REPAIR}")
