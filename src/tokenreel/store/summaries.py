"""Keeps a large manifest in the cache, packed, so that a node parses it once."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenreel.store.cached import cache_home, claim, read_sealed, sealed, write_cached
from tokenreel.store.checksums import seed_of
from tokenreel.store.manifest import Manifest
from tokenreel.store.records import Mark, current_mark, record_numbers
from tokenreel.store.table import PackedShards
from tokenreel.store.watch import Watched

_FOLDER = "manifests-3"  # it must change if what is kept does
_PATIENCE = 60  # seconds of waiting for another process to read a manifest
_QUICK_RECORDS = 1000
_QUICK_BYTES = 2**20


class Summary(NamedTuple):
    """A dataset as of one record."""

    mark: Mark
    header: Manifest
    splits: list[tuple[str, str, PackedShards]]  # each with its source and name


def load_summary(root: Path) -> Summary | None:
    """None unless the record that it was made from is still there, untouched."""
    path = _path(root)
    if (data := read_sealed(path, "cache", seed_of(path.stem))) is None:
        return None
    try:
        summary = msgspec.msgpack.decode(data, type=Summary)
    except msgspec.DecodeError:
        return None
    return summary if current_mark(root, summary.mark.number) == summary.mark else None


def save_summary(root: Path, summary: Summary) -> None:
    path = _path(root)
    write_cached(path, sealed(msgspec.msgpack.encode(summary), seed_of(path.stem)))


def making_summary(root: Path) -> contextlib.AbstractContextManager[object]:
    """Wait for any other process that is reading this manifest, unless that is quick."""
    numbers = record_numbers(root)
    first = current_mark(root, numbers[0]) if numbers else None
    if len(numbers) <= _QUICK_RECORDS and (not first or first.stamp[1] <= _QUICK_BYTES):
        return contextlib.nullcontext()
    return claim(_path(root), _PATIENCE)


def _path(root: Path) -> Path:
    with Watched(root):
        name = hashlib.sha256(os.fsencode(os.path.realpath(root))).hexdigest()[:32]
    return cache_home() / _FOLDER / f"{name}.summary"
