"""Reads the numbered records in a dataset's `manifest` folder."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenreel.errors import DataError, MismatchError, NotFoundError
from tokenreel.store.manifest import FORMAT, Commit, End, Manifest
from tokenreel.store.tracked import FilePolicy

_RECORD_NAME = re.compile(r"(\d{10})\.json")
_decode = msgspec.json.Decoder(Manifest | Commit | End).decode


class Head(NamedTuple):
    """A dataset as of one record."""

    manifest: Manifest
    number: int
    stamp: tuple[int, int]  # tells that record from one of a dataset rebuilt in the same place
    base: tuple[int, int]  # the stamp of the whole manifest that later records added to


def record_path(root: Path, number: int) -> Path:
    return root / record_name(number)


def record_name(number: int) -> str:
    return f"manifest/{number:010}.json"


def encode_record(record: Manifest | Commit | End) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record, order="deterministic")) + b"\n"


def record_numbers(root: Path) -> list[int]:
    try:
        names = os.listdir(root / "manifest")
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise DataError(f"cannot read {root / 'manifest'}: {error.strerror}.") from None
    return sorted(int(match[1]) for match in map(_RECORD_NAME.fullmatch, names) if match)


def read_head(root: Path, known: Head | None = None, policy: FilePolicy | None = None) -> Head:
    """The latest state. Given an earlier one, this reads only the records since."""
    if known and (head := _read_forward(root, known, policy)):
        return head
    tried = None
    while (numbers := record_numbers(root)) != tried:  # a writer may be replacing old records
        if not numbers and (url := re.search(r"\b(s3|gs|az|https?):/(.*)", str(root))):
            raise NotFoundError(
                f"{url[1]}://{url[2]} is not on a disk. Copy it to one with `tokenreel pull`, or "
                "read it through `tokenreel serve URL --cache DIR`."
            )
        if not numbers:
            raise NotFoundError(
                f"{root} is not a dataset: it has no manifest. Make one with `tokenreel build`."
            )
        if head := _read_backward(root, numbers[-1], policy):
            return head
        tried = numbers
    raise DataError(
        f"records are missing from {root / 'manifest'}. Restore them, or rebuild with --force."
    )


def _read_forward(root: Path, known: Head, policy: FilePolicy | None) -> Head | None:
    added: list[Commit | End] = []
    stamp = known.stamp
    while found := _read(root, known.number + len(added) + 1, policy):
        record, stamp = found
        if isinstance(record, Manifest):
            return None
        added.append(record)
    # Old records go oldest first: while this one stands, no gap can hide later ones.
    try:
        if _stamp(record_path(root, known.number).stat()) != known.stamp:
            return None
    except OSError:
        return None
    if not added:
        return known
    return Head(_apply(root, known.manifest, added), known.number + len(added), stamp, known.base)


def _read_backward(root: Path, last: int, policy: FilePolicy | None) -> Head | None:
    added: list[Commit | End] = []
    stamps = []
    while found := _read(root, last - len(added), policy):
        record, stamp = found
        stamps.append(stamp)
        if isinstance(record, Manifest):
            return Head(_apply(root, record, added[::-1]), last, stamps[0], stamp)
        added.append(record)
    return None


def _apply(root: Path, manifest: Manifest, records: list[Commit | End]) -> Manifest:
    named = {name for build in manifest.builds for name in build.sources}
    if unknown := (named | {record.source for record in records}) - manifest.sources.keys():
        raise DataError(
            f"{root / 'manifest'} is damaged: source {min(unknown)!r} is not declared. "
            "Restore it, or rebuild with --force."
        )
    return manifest.after(records)


def _read(
    root: Path, number: int, policy: FilePolicy | None
) -> tuple[Manifest | Commit | End, tuple[int, int]] | None:
    path = record_path(root, number)
    try:
        with path.open("rb") as file:
            if policy:
                policy.check_inside(path)
            data, stamp = file.read(), _stamp(os.fstat(file.fileno()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}.") from None
    try:
        version = msgspec.json.decode(data, type=_Versioned).format
        if version == FORMAT:
            return _decode(data), stamp
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(
            f"{path} is damaged: {error}. Restore it, or rebuild with --force."
        ) from None
    raise MismatchError(
        f"{root} has format version {version}, and this tokenreel reads version {FORMAT}. "
        "Upgrade tokenreel."
    )


class _Versioned(msgspec.Struct):
    format: int = FORMAT


def _stamp(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_ino, stat.st_mtime_ns
