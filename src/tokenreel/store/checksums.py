"""The checksum of each small block of a file. docs/format.md specifies them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from tokenreel.arrays import Ints

# A row is read in whole blocks. At one page each, that takes no more from the disk than the row.
BLOCK = 4096
CHECKSUM = np.dtype("<u8")

Hashes = NDArray[np.uint64]


def blocks_of(data: NDArray[np.uint8]) -> list[memoryview]:
    """Its whole blocks."""
    memory = data.data
    return [memory[start : start + BLOCK] for start in range(0, len(data) - BLOCK + 1, BLOCK)]


def hash_blocks(blocks: Sequence[memoryview]) -> Hashes:
    return np.frombuffer(b"".join(map(xxh3_64_digest, blocks)), ">u8").astype(np.uint64)


def seed_of(sha256: str) -> int:
    return int(sha256[:16], 16)


def seeded(hashes: Hashes, seeds: Hashes | np.uint64, numbers: Ints) -> Hashes:
    """Ties each hash to its block's file and number, so that a misplaced block fails too."""
    return hashes ^ (seeds + numbers.astype(np.uint64))


class BlockHasher:
    """Makes a file's checksums as it is written, which is before its sha256 is known."""

    def __init__(self) -> None:
        self._hashes: list[Hashes] = []
        self._rest = b""

    def update(self, data: bytes | memoryview) -> None:
        pending = np.frombuffer(self._rest + data, np.uint8)
        whole = len(pending) - len(pending) % BLOCK
        self._hashes.append(hash_blocks(blocks_of(pending)))
        self._rest = pending[whole:].tobytes()

    def finish(self, seed: int) -> bytes:
        self.update(bytes(-len(self._rest) % BLOCK))
        hashes = np.concatenate(self._hashes)
        return seeded(hashes, np.uint64(seed), np.arange(len(hashes))).astype(CHECKSUM).tobytes()


def checksums_of(data: bytes, seed: int) -> bytes:
    hasher = BlockHasher()
    hasher.update(data)
    return hasher.finish(seed)


def checksums_size(size: int) -> int:
    """The bytes that a file's checksums take."""
    return (size + BLOCK - 1) // BLOCK * CHECKSUM.itemsize
