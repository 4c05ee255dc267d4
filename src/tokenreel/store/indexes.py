"""A cache for tables derived from a shard's document ends. It is always safe to delete.

A file is named for the content and width that it was derived from, appears by rename, and is
checksummed, so any number of processes may share the cache. A damaged file is derived again.
"""

import contextlib
import functools
import os
import random
import struct
import threading
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints
from tokenreel.errors import UsageError
from tokenreel.pool import Pool, usable_cores
from tokenreel.store.array import ShardFiles
from tokenreel.store.files import cache_home
from tokenreel.store.mappings import Mapping
from tokenreel.store.shard import END

_HEADER = struct.Struct("<qqII")  # rows, table lines, the table's CRC, the CRC of those three
_INLINE_BYTES = 16_384  # of document ends; more would hold the interpreter for too long


class Index(NamedTuple):
    """How many rows a layout cuts from one shard, and its table for finding them."""

    rows: int
    table: Ints  # two-dimensional


class Deriver(NamedTuple):
    """A way to make an index from a shard's document ends, for rows of one width."""

    name: str  # part of the file name: it must change if the function's results do
    function: Callable[[Ints, int], Index]
    width: int


_row_counts: dict[tuple[str, Deriver], int] = {}
_deriving: dict[tuple[str, Deriver], threading.Lock] = {}


def count_rows(shards: Sequence[ShardFiles], deriver: Deriver) -> list[int]:
    """Each shard's rows. Large missing indexes are derived by other processes, in parallel."""
    keys = [(shard.ends.sha256, deriver) for shard in shards]
    if not all(key in _row_counts for key in keys):
        with _deriving.setdefault(keys[0], threading.Lock()):  # of many ranks, the first does it
            _fill_row_counts(shards, deriver)
    return [_row_counts[key] for key in keys]


def _fill_row_counts(shards: Sequence[ShardFiles], deriver: Deriver) -> None:
    missing = []
    for shard in shards:
        key = shard.ends.sha256, deriver
        if key not in _row_counts:
            if header := _read_header(_path(shard, deriver)):
                _row_counts[key] = header[0]
            else:
                missing.append(shard)
    random.Random().shuffle(missing)  # so that processes that start together share the work
    if sum(shard.ends.size for shard in missing) <= _INLINE_BYTES:
        counts = [_rows(shard, deriver) for shard in missing]
    else:
        with Pool(usable_cores()) as pool:
            futures = [pool.submit(_rows, shard, deriver) for shard in missing]
            counts = [future.result() for future in futures]
    for shard, count in zip(missing, counts, strict=True):
        _row_counts[shard.ends.sha256, deriver] = count


@functools.lru_cache(maxsize=4096)
def read_table(shard: ShardFiles, deriver: Deriver) -> Ints:
    if index := _load(_path(shard, deriver)):
        return index.table
    if shard.ends.size <= _INLINE_BYTES:
        return _derive(shard, deriver).table
    with Pool(1) as pool:
        return pool.submit(_derive, shard, deriver).result().table


def ensure_cached(shard: ShardFiles, deriver: Deriver) -> None:
    path = _path(shard, deriver)
    if not _load(path) and not (_derive(shard, deriver) and _load(path)):
        raise UsageError(
            f"cannot keep indexes in {path.parent}. Set TOKENREEL_CACHE to a writable folder."
        )


def _rows(shard: ShardFiles, deriver: Deriver) -> int:
    header = _read_header(_path(shard, deriver))
    return header[0] if header else _derive(shard, deriver).rows


def _derive(shard: ShardFiles, deriver: Deriver) -> Index:
    index = deriver.function(shard.read_ends(), deriver.width)
    table = index.table.astype(END).tobytes()
    fields = index.rows, len(index.table), zlib.crc32(table)
    path = _path(shard, deriver)
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    with contextlib.suppress(OSError):  # with no writable cache, the index lives in memory
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_HEADER.pack(*fields, _checksum(fields)) + table)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return index


def _load(path: Path) -> Index | None:
    if header := _read_header(path):
        rows, lines, crc = header
        with contextlib.suppress(OSError), path.open("rb") as file:
            whole = np.asarray(Mapping(file, os.fstat(file.fileno()).st_size))
            table = whole[_HEADER.size :].data
            if zlib.crc32(table) == crc:
                return Index(rows, np.frombuffer(table, END).reshape(lines, -1))
    return None


def _read_header(path: Path) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError, struct.error), path.open("rb") as file:
        rows, lines, crc, checksum = _HEADER.unpack(file.read(_HEADER.size))
        if checksum == _checksum((rows, lines, crc)):
            return rows, lines, crc
    return None


def _checksum(fields: tuple[int, int, int]) -> int:
    return zlib.crc32(_HEADER.pack(*fields, 0))


def _path(shard: ShardFiles, deriver: Deriver) -> Path:
    return (
        cache_home() / "indexes" / f"{deriver.name}-{deriver.width}" / f"{shard.ends.sha256}.index"
    )
