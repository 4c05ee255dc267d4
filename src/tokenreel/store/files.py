"""Writing files durably, and checking them. A dataset's carry their hash in their name."""

import contextlib
import errno
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tokenreel.errors import Busy, DataError
from tokenreel.store.manifest import File
from tokenreel.store.watch import Watched

REPAIR = "Restore it from a copy, or rebuild the dataset with --force."
_UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF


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
    draft = path.with_name(f"{path.name}.part")  # one name, so that a kill leaves one at most
    with _sole_writer(draft) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
    sync(path.parent)


def _sole_writer(draft: Path) -> BinaryIO:
    while True:
        file = open(os.open(draft, os.O_RDWR | os.O_CREAT, 0o666), "r+b")  # noqa: SIM115
        lock_if_possible(file)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), draft.stat()):
                file.truncate()
                return file
        file.close()  # the writer before this one has renamed it


def lock_if_possible(file: BinaryIO) -> None:
    """NFS needs the file to be open for writing, and some mounts have no locks at all."""
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # some mounts cannot sync a folder
        if error.errno not in _UNSUPPORTED or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def read_checked(root: Path, file: File) -> bytes:
    path = root / file.path
    try:
        with Watched(path):
            data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    if hashlib.sha256(data).hexdigest() != file.sha256:
        raise damaged(path)
    return data


def check_size(path: str | Path, expected: int) -> os.stat_result:
    try:
        with Watched(path):
            stat = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from None
    if stat.st_size != expected:
        raise DataError(f"{path} has {stat.st_size:,} bytes and should have {expected:,}. {REPAIR}")
    return stat


def place_of(root: Path, file: File) -> tuple[str, int, int]:
    """The path that holds a file's bytes, where they start, and the size of all that is there."""
    if outside := file.outside:
        if outside.offset + file.size > outside.size:
            raise DataError(
                f"the manifest of {root} is damaged: a shard is past its file. {REPAIR}"
            )
        return outside.path, outside.offset, outside.size
    return f"{root}/{file.path}", 0, file.size


def read_blocks(root: Path, file: File) -> Iterator[bytes]:
    path, offset, whole = place_of(root, file)
    check_size(path, whole)
    return blocks_at(path, offset, file.size)


def check_sha256(root: Path, file: File) -> None:
    path, offset, whole = place_of(root, file)
    check_size(path, whole)
    if sha256_of(path, offset, file.size) != file.sha256:
        raise damaged(path)


def sha256_of(path: str | Path, offset: int, size: int) -> str:
    hashed = hashlib.sha256()
    for block in blocks_at(path, offset, size):
        hashed.update(block)
    return hashed.hexdigest()


def blocks_at(path: str | Path, offset: int, size: int) -> Iterator[bytes]:
    try:
        with Watched(path):
            stream = open(path, "rb", buffering=0)  # noqa: SIM115
        with stream:
            stream.seek(offset)
            while size:
                with Watched(path):
                    block = stream.read(min(size, 2**20))
                if not block:
                    return
                size -= len(block)
                yield block
    except OSError as error:
        raise unreadable(path, error) from None


def damaged(path: str | Path) -> DataError:
    return DataError(f"{path} is damaged: its sha256 is not the one recorded. {REPAIR}")


def is_shortage(error: BaseException) -> bool:
    """Whether the process has run out of files or of memory, which says nothing of the data."""
    short = errno.EMFILE, errno.ENFILE, errno.ENOMEM
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in short)


def unreadable(path: str | Path, error: OSError, fix: str = REPAIR) -> DataError | Busy:
    if is_shortage(error):
        return Busy(
            f"cannot read {path} just now: {error.strerror}. Try again, or raise the limit that "
            "`ulimit` shows."
        )
    return DataError(f"cannot read {path}: {error.strerror}. {fix}".rstrip())
