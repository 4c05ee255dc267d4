"""One shard's index as a file: a header, then its columns, then the checksums of their blocks.

A file is named for the content and width that it was derived from. A damaged one is derived again.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenreel.arrays import Ints, ceil_div
from tokenreel.errors import DataError
from tokenreel.memo import Memo
from tokenreel.pool import Pool, usable_cores
from tokenreel.store.cached import SEAL_SIZE, cache_home, read_sealed, sealed, write_cached
from tokenreel.store.checksums import checksums_of, seed_of
from tokenreel.store.columns import WORD, pack
from tokenreel.store.files import unreadable
from tokenreel.store.mended import discard_damaged
from tokenreel.store.opener import ShardFiles, read_ends
from tokenreel.store.ranges.choice import is_local
from tokenreel.store.ranges.local import release_files
from tokenreel.store.ranges.pread import descriptors, read_parts
from tokenreel.store.ranges.stored import Access, Checksums, Parts, Readable, StoredFile
from tokenreel.store.shard import END
from tokenreel.store.watch import Watched, working

INLINE_BYTES = 16_384  # of document ends; deriving more would hold the interpreter for too long

_FIX = "Set TOKENREEL_CACHE to a folder on a good disk."
_unwritten: Memo[bytes] = Memo(2**28)  # with no writable cache, indexes live in memory
_turns = threading.Semaphore(usable_cores())


class Index(NamedTuple):
    """How many rows a layout cuts from one shard, and its tables for finding them."""

    rows: int
    ends: Ints  # rising: divides the first rows into parts, which can be searched
    columns: Sequence[Ints]  # of integers from zero up, each stored in as few bits as it needs


class Deriver(NamedTuple):
    """A way to make an index from a shard's document ends, for rows of one width."""

    name: str  # it must change if the function's results do
    function: Callable[[Ints, int], Index]
    columns: int  # how many it gives
    width: int
    folder: str

    @classmethod
    def of(
        cls, name: str, function: Callable[[Ints, int], Index], columns: int, width: int
    ) -> "Deriver":
        folder = cache_home().absolute() / "indexes" / f"{name}-{width}"
        return cls(name, function, columns, width, str(folder))

    def seed(self, sha256: str) -> int:
        """For the checksums of what is derived from the content with this hash."""
        return seed_of(sha256) ^ _salt(self.name, self.width)

    def encode(self, ends: Ints, seed: int) -> bytes:
        """The content of a shard's index file."""
        index = self.function(ends, self.width)
        lists = [(index.ends, WORD)]
        lists += [(column, int(column.max(initial=1)).bit_length()) for column in index.columns]
        header = [index.rows, index.ends.max(initial=0)]
        for values, bits in lists:
            header += len(values), bits
        body = b"".join(pack(values, bits) for values, bits in lists)
        return sealed(np.array(header, END).tobytes(), seed) + body + checksums_of(body, seed)

    @property
    def header_items(self) -> int:
        return 2 + 2 * (1 + self.columns)

    @property
    def header_size(self) -> int:
        return self.header_items * END.itemsize + SEAL_SIZE


class Headers(NamedTuple):
    """Those of some indexes. The lists of each are its `ends`, and then its columns."""

    rows: Ints  # (shards,)
    divided: Ints  # (shards,) the rows that `ends` divides
    counts: Ints  # (shards, lists)
    bits: Ints  # (shards, lists)

    @classmethod
    def of(cls, lines: Ints) -> "Headers":
        return cls(lines[:, 0], lines[:, 1], lines[:, 2::2], lines[:, 3::2])

    def size(self, lists: int | None = None) -> Ints:
        """The bytes of each index's first lists, or of all."""
        sizes: Ints = ceil_div(self.counts[:, :lists] * self.bits[:, :lists], 8).sum(axis=1)
        return sizes


class Derivation(NamedTuple):
    """All that it takes to make one index, in any process."""

    deriver: Deriver
    ends: StoredFile
    tokens: int

    @classmethod
    def of(cls, deriver: Deriver, shard: ShardFiles) -> "Derivation":
        return cls(deriver, shard.ends, shard.entry.length)

    @property
    def path(self) -> str:
        sha256 = self.ends.sha256
        return f"{self.deriver.folder}/{sha256[:2]}/{sha256}.index"

    @property
    def seed(self) -> int:
        return self.deriver.seed(self.ends.sha256)

    def cached_header(self) -> bytes | None:
        header = read_sealed(self.path, "index", self.seed, self.deriver.header_size)
        return None if header is None else header.tobytes()

    def header_in(self, content: bytes) -> bytes:
        return content[: self.deriver.header_size - SEAL_SIZE]

    def is_whole(self) -> bool:
        """Whether the cache has it, undamaged. If it is damaged, it is deleted."""
        if not (header := self.cached_header()):
            return False
        [size] = Headers.of(np.frombuffer(header, END)[None]).size()
        try:
            with Watched(self.path):
                content = Path(self.path).read_bytes()[self.deriver.header_size :]
        except OSError:
            return False
        if content[size:] == checksums_of(content[:size], self.seed) and len(content) >= size:
            return True
        discard_damaged("index", self.path)
        return False

    def derive(self, pool: Pool | None = None) -> tuple[bytes, bool]:
        """Its file's content, and whether the cache has taken that.

        A pool only computes. The files are read here, where it shows if one is stuck.
        """
        ends = read_ends(self.ends, self.tokens)
        if pool:
            content = pool.submit(self.deriver.encode, ends, self.seed).result()
        else:
            content = self.deriver.encode(ends, self.seed)
        if not (cached := write_cached(Path(self.path), content)):
            _unwritten.get(self.path, lambda: content, len)
        return content, cached


@functools.cache
def _salt(name: str, width: int) -> int:
    return xxh3_64_intdigest(f"{name}-{width}".encode())


class IndexFile(Readable):
    """An index's lists. Its checksums come after them in the same file."""

    __slots__ = ("_derivation",)

    def __init__(self, derivation: Derivation, size: int, checked: bool = True) -> None:
        self._derivation = derivation
        self.path = derivation.path
        self.size = size
        self.access = Access.DISK if is_local(derivation.deriver.folder) else Access.MOUNTED
        self.checksums = None
        if checked:
            self.checksums = Checksums(IndexFile(derivation, size, False), size, derivation.seed)

    def read_into(self, parts: Parts) -> None:
        offset = self._derivation.deriver.header_size
        if content := _unwritten.peek(self.path):
            for start, memory in parts:
                memory[:] = content[offset + start : offset + start + len(memory)]
            return
        try:
            with Watched(self.path):
                descriptor = descriptors()(self.path, 0, None)
                whole = read_parts(descriptor.number, offset, parts)
        except OSError as error:
            raise unreadable(self.path, error, _FIX) from None
        if not whole:
            raise self.mismatch()

    def forget(self) -> None:
        """An index that is damaged or gone is derived again here."""
        release_files()
        with _turns:
            if _unwritten.peek(self.path) or self._derivation.is_whole():
                return
            with working(f"deriving {self.path} again"), Pool(1) as pool:
                small = self._derivation.ends.size <= INLINE_BYTES
                self._derivation.derive(None if small else pool)
        release_files()  # another thread may have opened the damaged file meanwhile

    def mismatch(self) -> DataError:
        return DataError(f"{self.path} is damaged each time that it is written. {_FIX}")
