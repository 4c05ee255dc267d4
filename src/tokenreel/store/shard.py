"""Writes a shard's files."""

import hashlib
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Bools, Ints
from tokenreel.store.checksums import BlockHasher, seed_of
from tokenreel.store.files import NewFile, write_file
from tokenreel.store.manifest import Dtype, File, Manifest, Shard
from tokenreel.store.masks import pack_mask
from tokenreel.store.origins import encode_origins

DTYPES: dict[Dtype, np.dtype[Any]] = {
    name: np.dtype(name).newbyteorder("<") for name in get_args(Dtype)
}
END = np.dtype("<i8")
KINDS = ("tokens", "ends", "origins")  # those that every shard has, except a view's
VIEW_KINDS = ("picks", "ends", "checksums")
PINNED = ("tokens", "picks", "ends", "mask")  # in the order of a shard's digest and checksums


def pinned_kinds(kinds: Container[str]) -> list[str]:
    """Those that batches depend on.

    >>> pinned_kinds({"ends", "origins", "tokens"})
    ['tokens', 'ends']
    """
    return [kind for kind in PINNED if kind in kinds]


def digests_of(header: Manifest, shards: Iterable[Shard], first: bytes = b"") -> list[bytes]:
    """The k-th pins the first k shards of a split. With `first`, they go on from that digest."""
    start = header.dtype + (header.parent.digest if header.parent else "")
    digests = [first or hashlib.sha256(start.encode()).digest()]
    for shard in shards:
        hashes = (shard.files[kind].sha256 for kind in pinned_kinds(shard.files))
        digests.append(hashlib.sha256((digests[-1].hex() + "".join(hashes)).encode()).digest())
    return digests


def dtype_for(vocab_size: int) -> Dtype:
    return "uint16" if vocab_size <= 2**16 else "uint32"


class ShardWriter:
    """One shard, while its documents are being added."""

    def __init__(self, folder: Path, stem: str, dtype: Dtype, masked: bool = False) -> None:
        kinds = (*KINDS, "mask") if masked else KINDS
        self._dtype = DTYPES[dtype]
        self._folder = folder
        self._stem = stem
        self._files = {kind: NewFile(folder, stem, kind) for kind in kinds}
        self._hashers = {kind: BlockHasher() for kind in pinned_kinds(kinds)}
        self._documents = self._tokens = 0
        self._last_bits: Bools = np.empty(0, np.bool_)  # of the mask, too few for a byte

    def add(
        self,
        tokens: NDArray[Any],
        lengths: Sequence[int],
        inputs: Sequence[str],
        lines: Sequence[int],
        ids: Sequence[str | None],
    ) -> None:
        """Append documents, given end to end in `tokens`. The rest have an item for each."""
        self._write("tokens", tokens.astype(self._dtype, copy=False).data)
        self._write("ends", (self._tokens + np.cumsum(lengths)).astype(END).data)
        self._files["origins"].write(encode_origins(self._documents, inputs, lines, ids))
        self._documents += len(lengths)
        self._tokens += len(tokens)

    def add_mask(self, trained: Bools) -> None:
        """Whether each of the latest tokens is trained."""
        bits = np.concatenate([self._last_bits, trained])
        whole, self._last_bits = np.split(bits, [len(bits) // 8 * 8])
        self._write("mask", pack_mask(whole).data)

    def finish(self) -> Shard:
        if len(self._last_bits):
            self._write("mask", pack_mask(self._last_bits).data)
        files = {kind: file.finish() for kind, file in self._files.items()}
        files["checksums"] = write_checksums(self._folder, self._stem, files, self._hashers)
        return Shard(self._documents, self._tokens, files)

    def _write(self, kind: str, data: memoryview) -> None:
        self._files[kind].write(data)
        self._hashers[kind].update(data)


def write_view_shard(folder: Path, stem: str, picks: Ints, lengths: Ints) -> Shard:
    """A shard of the documents that start at `picks` in a parent."""
    files, hashers = {}, {}
    for kind, values in (("picks", picks), ("ends", np.cumsum(lengths))):
        data = values.astype(END).tobytes()
        files[kind] = write_file(folder, stem, kind, data)
        hashers[kind] = BlockHasher()
        hashers[kind].update(data)
    files["checksums"] = write_checksums(folder, stem, files, hashers)
    return Shard(len(picks), int(lengths.sum()), files)


def write_checksums(
    folder: Path, stem: str, files: Mapping[str, File], hashers: Mapping[str, BlockHasher]
) -> File:
    """`hashers` have been given the content of a shard's `files`, by kind."""
    parts = (hashers[kind].finish(seed_of(files[kind].sha256)) for kind in pinned_kinds(files))
    return write_file(folder, stem, "checksums", b"".join(parts))
