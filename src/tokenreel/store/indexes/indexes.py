"""The indexes of many shards, read as one."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from tokenreel.arrays import Ints, starts_of
from tokenreel.errors import require
from tokenreel.store.cached import read_sealed, sealed, write_cached
from tokenreel.store.columns import Column, Partition
from tokenreel.store.indexes.deriving import ensure_cached, headers_of
from tokenreel.store.indexes.file import Derivation, Deriver, Headers, IndexFile
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.shard import END
from tokenreel.store.table import Prefix, Shards

Submit = Callable[..., Future[Any]]  # runs a function elsewhere

_LEAST_LISTED = 32  # headers read one by one, from which on they are also kept as one file
_SHARDS_A_TASK = 16

_finding: dict[Deriver, threading.Lock] = {}


class Indexes:
    """One index for each of some shards. Making this derives those that are missing."""

    def __init__(self, shards: Shards, deriver: Deriver) -> None:
        self._shards = shards
        self._deriver = deriver
        if any(len(_known(prefix, deriver)) < prefix.shards for prefix in shards.prefixes):
            with _finding.setdefault(deriver, threading.Lock()):  # the first stream does it
                _find_headers(shards.prefixes, deriver)
        self._lines = [_known(prefix, deriver)[: prefix.shards] for prefix in shards.prefixes]
        self.row_starts = starts_of(np.concatenate([Headers.of(n).rows for n in self._lines]))

    @functools.cached_property
    def parts(self) -> Partition:
        """What the indexes' `ends` divide: the first rows of each shard, numbered end to end."""
        return Partition(self._lists[0], starts_of(self._headers(lambda some: some.divided)))

    @functools.cached_property
    def columns(self) -> list[Column]:
        return self._lists[1:]

    @functools.cached_property
    def _lists(self) -> list[Column]:
        shards, deriver = self._shards, self._deriver
        sizes = self._headers(Headers.size)

        @functools.lru_cache(maxsize=1024)
        def file_of(shard: int) -> IndexFile:
            return IndexFile(Derivation.of(deriver, shards[shard]), int(sizes[shard]))

        def column(number: int) -> Column:
            counts = self._headers(lambda some: some.counts[:, number])
            offsets = self._headers(lambda some: some.size(number))
            bits = self._headers(lambda some: some.bits[:, number])
            return Column(file_of, starts_of(counts), offsets, bits, (shards.key, deriver, number))

        return [column(number) for number in range(1 + deriver.columns)]

    def _headers(self, field: Callable[[Headers], Ints]) -> Ints:
        return np.concatenate([field(Headers.of(lines)) for lines in self._lines])


def prepare(shards: Shards, deriver: Deriver, submit: Submit) -> None:
    """See that every index is whole and in the cache."""
    wanted = [Derivation.of(deriver, shard) for shard in shards]
    groups = (wanted[at : at + _SHARDS_A_TASK] for at in range(0, len(wanted), _SHARDS_A_TASK))
    tasks = [submit(ensure_cached, group) for group in groups]
    require(
        all(task.result() for task in tasks) and all(in_flight(Derivation.cached_header, wanted)),
        f"cannot keep indexes in {deriver.folder}. Set TOKENREEL_CACHE to a writable folder, "
        "which any workers on other machines have at the same path.",
    )


def _known(prefix: Prefix, deriver: Deriver) -> Ints:
    """The headers of as many of a split's first shards as this process has found."""
    return prefix.table.derived.get(deriver, np.empty((0, deriver.header_items), END))


def _find_headers(prefixes: Sequence[Prefix], deriver: Deriver) -> None:
    def unknown(prefix: Prefix) -> range:
        return range(len(_known(prefix, deriver)), prefix.shards)

    def learn(prefix: Prefix, headers: bytes | memoryview, after: int) -> None:
        lines = np.frombuffer(headers, END).reshape(-1, deriver.header_items)
        prefix.table.derived[deriver] = np.concatenate([_known(prefix, deriver)[:after], lines])

    def list_of(prefix: Prefix) -> tuple[Path, int]:
        """The file that has all its headers, and that file's seed."""
        digest = prefix.table.digest(prefix.shards)
        return Path(deriver.folder, "lists", f"{digest}.headers"), deriver.seed(digest)

    def read_list(prefix: Prefix) -> memoryview | None:
        path, seed = list_of(prefix)
        return read_sealed(path, "index", seed)

    long = [prefix for prefix in prefixes if len(unknown(prefix)) >= _LEAST_LISTED]
    for prefix, listed in zip(long, in_flight(read_list, long), strict=True):
        if listed:
            learn(prefix, listed, after=0)

    left = [(prefix, unknown(prefix)) for prefix in prefixes if unknown(prefix)]
    wanted = [Derivation.of(deriver, prefix.table[i]) for prefix, some in left for i in some]
    headers = iter(headers_of(wanted))
    for prefix, some in left:
        own = b"".join(next(headers) for _ in some)
        if unknown(prefix):  # two prefixes may be of one split
            learn(prefix, own, after=some.start)
        if len(some) >= _LEAST_LISTED:
            lines = _known(prefix, deriver)[: prefix.shards]
            path, seed = list_of(prefix)
            write_cached(path, sealed(lines.tobytes(), seed))
