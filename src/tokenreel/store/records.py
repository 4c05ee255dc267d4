"""Reads the numbered records in a dataset's `manifest` folder."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from tokenreel.errors import DataError, MismatchError, NotFoundError
from tokenreel.store.files import unreadable
from tokenreel.store.manifest import FORMAT, LATEST_FORMAT, Commit, End, Manifest
from tokenreel.store.moved import relocated
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.watch import Watched

_RECORD_NAME = re.compile(r"(\d{10})\.json")
_decode = msgspec.json.Decoder(Manifest | Commit | End).decode


class Head(NamedTuple):
    """A dataset as of one record."""

    manifest: Manifest
    number: int


class Mark(NamedTuple):
    """A record that has been read, told from one of a dataset rebuilt in the same place."""

    number: int
    stamp: tuple[int, int, int]  # its file's inode, size and time
    changed_ns: int  # its ctime, which also moves when its writer removes the draft


class Records(NamedTuple):
    """Consecutive records, up to the latest."""

    manifest: Manifest | None  # the first, unless they only add to what was known
    added: list[Commit | End]
    last: Mark


def record_path(root: Path, number: int) -> Path:
    return root / record_name(number)


def record_name(number: int) -> str:
    return f"manifest/{number:010}.json"


def check_name_of(record: str) -> str:
    """The name of the file that holds a record's checksum."""
    return f"{os.path.splitext(record)[0]}.xxh3"


def encode_check(record: bytes) -> bytes:
    return f"{xxh3_64_hexdigest(record)}\n".encode()


def encode_record(record: Manifest | Commit | End) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record, order="deterministic")) + b"\n"


def record_numbers(root: Path) -> list[int]:
    try:
        with Watched(root / "manifest"):
            names = os.listdir(root / "manifest")
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable(root / "manifest", error, fix="") from None
    return sorted(int(match[1]) for match in map(_RECORD_NAME.fullmatch, names) if match)


def read_head(root: Path) -> Head:
    """The latest state, with every shard."""
    manifest, added, last = read_records(root)
    assert manifest
    return Head(apply_records(root, manifest, added), last.number)


def read_records(
    root: Path, known: Mark | None = None, policy: FilePolicy | None = None
) -> Records:
    """From the latest whole manifest on, or only those since `known` if that is enough."""
    if known and (records := _read_forward(root, known, policy)):
        return records
    tried = None
    while (numbers := record_numbers(root)) != tried:  # a writer may be replacing old records
        if not numbers and (url := re.search(r"\b(s3|gs|az|https?):/(.*)", str(root))):
            raise NotFoundError(
                f"there is no folder {url[0]}. For a bucket, give {url[1]}://{url[2]} as a string, "
                "since a Path drops one of its slashes."
            )
        if not numbers:
            raise NotFoundError(
                f"{root} is not a dataset: it has no manifest. Make one with `tokenreel build`."
            )
        if records := _read_backward(root, numbers[-1], policy):
            return records
        tried = numbers
    raise DataError(
        f"records are missing from {root / 'manifest'}. Restore them, or rebuild with --force."
    )


def current_mark(root: Path, number: int) -> Mark | None:
    path = record_path(root, number)
    try:
        with Watched(path):
            return _mark(number, path.stat())
    except OSError:
        return None


def _read_forward(root: Path, known: Mark, policy: FilePolicy | None) -> Records | None:
    added: list[Commit | End] = []
    last = known
    while found := _read(root, last.number + 1, policy):
        record, last = found
        if isinstance(record, Manifest):
            return None
        added.append(record)
    # Old records go oldest first: while this one stands, no gap can hide later ones.
    now = current_mark(root, known.number)
    return Records(None, added, last) if now and now.stamp == known.stamp else None


def _read_backward(root: Path, last: int, policy: FilePolicy | None) -> Records | None:
    added: list[Commit | End] = []
    marks = []
    while found := _read(root, last - len(added), policy):
        record, mark = found
        marks.append(mark)
        if isinstance(record, Manifest):
            return Records(record, added[::-1], marks[0])
        added.append(record)
    return None


def apply_records(root: Path, manifest: Manifest, records: Sequence[Commit | End]) -> Manifest:
    named = {name for build in manifest.builds for name in build.sources}
    if unknown := (named | {record.source for record in records}) - manifest.sources.keys():
        raise DataError(
            f"{root / 'manifest'} is damaged: source {min(unknown)!r} is not declared. "
            "Restore it, or rebuild with --force."
        )
    return manifest.after(records)


def _read(
    root: Path, number: int, policy: FilePolicy | None
) -> tuple[Manifest | Commit | End, Mark] | None:
    path = record_path(root, number)
    if not (found := _content(path, policy)):
        return None
    data, stat = found
    check_path = root / check_name_of(record_name(number))
    if (check := _content(check_path, policy)) and check[0] != encode_check(data):
        raise DataError(
            f"{path} is damaged: it does not match its checksum. Restore it, or rebuild with "
            f"--force. If you have edited it on purpose, delete {check_path.name} beside it."
        )
    try:
        version = msgspec.json.decode(data, type=_Versioned).format
        if not FORMAT <= version <= LATEST_FORMAT:
            raise MismatchError(
                f"{root} has format version {version}, and this tokenreel reads up to version "
                f"{LATEST_FORMAT}. Upgrade tokenreel."
            )
        record = _decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(
            f"{path} is damaged: {error}. Restore it, or rebuild with --force."
        ) from None
    return relocated(root, record) if isinstance(record, Manifest) else record, _mark(number, stat)


def _content(path: Path, policy: FilePolicy | None) -> tuple[bytes, os.stat_result] | None:
    try:
        with Watched(path), path.open("rb") as file:
            if policy:
                policy.check_inside(path)
            return file.read(), os.fstat(file.fileno())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error, fix="") from None


class _Versioned(msgspec.Struct):
    format: int = FORMAT


def _mark(number: int, stat: os.stat_result) -> Mark:
    return Mark(number, (stat.st_ino, stat.st_size, stat.st_mtime_ns), stat.st_ctime_ns)
