"""Reads a token file once: cuts it into shards, hashes and checks each, and writes their ends."""

import contextlib
import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.errors import DataError, InputError, UsageError
from tokenreel.store.checksums import BlockHasher
from tokenreel.store.files import check_sha256, write_file
from tokenreel.store.foreign.base import TokenFile
from tokenreel.store.manifest import File, Outside, Shard
from tokenreel.store.masks import pack_mask
from tokenreel.store.origins import encode_origins
from tokenreel.store.shard import DTYPES, END, KINDS, pinned_kinds, write_checksums

SHARD_TOKENS = 100_000_000  # about; a shard holds whole documents
_BLOCK = 2**22
_PLAUSIBLE_IDS = 2**24

_Span = tuple[int, int]  # of tokens
_Read = tuple[Shard, int, Counter[str]]  # with its largest id


class Marks(NamedTuple):
    """The ids that end and start documents, if the user has named them."""

    eos: int | None
    bos: int | None


class Scanned(NamedTuple):
    """What reading another tool's file found."""

    shards: list[Shard]  # all their files but the tokens are in the given folder
    largest_id: int
    counts: Counter[str]


def scan(file: TokenFile, marks: Marks, folder: Path, stem: str, threads: Executor) -> Scanned:
    if not file.tokens:
        return Scanned([], 0, Counter(empty_files=1))
    before = file.path.stat()
    outside = Outside(str(file.path.resolve()), file.offset, before.st_size, before.st_mtime_ns)
    tokens = np.asarray(np.memmap(file.path, DTYPES[file.dtype], "r", file.offset, file.tokens))
    _check_width(file, tokens[:_BLOCK])
    spans = itertools.pairwise(_edges(file, tokens, marks))
    read = functools.partial(_shard, file, outside, tokens, marks, folder)
    one = functools.partial(_remembered, read, folder, _identity(file, outside, marks))
    stems = (f"{stem}{number:04}" for number in itertools.count())
    shards, largest, counts, lines = [], 0, Counter[str](), 0
    for shard, top, some in threads.map(one, stems, spans):
        shards.append(replace(shard, line_offset=lines if file.ends is None else 0))
        largest, counts, lines = max(largest, top), counts + some, lines + shard.documents
    if file.ends is not None:
        counts["empty"] = len(file.ends) - lines
    elif marks != (None, None):
        counts["cut"] = int(
            tokens[0] != marks.bos if marks.eos is None else tokens[-1] != marks.eos
        )
    if file.path.stat().st_mtime_ns != before.st_mtime_ns:
        raise InputError(f"{file.path} changed while it was read. Import it once it is complete.")
    return Scanned(shards, largest, counts)


def _identity(file: TokenFile, outside: Outside, marks: Marks) -> str:
    """A hash of all that its shards depend on."""
    hashed = xxhash.xxh3_128(repr((str(file.path), outside, file.dtype, marks)).encode())
    for array in (file.ends, file.mask):
        hashed.update(b"none" if array is None else np.ascontiguousarray(array).data)
    hashed.update(msgspec.json.encode(file.origins))
    return hashed.hexdigest()


def _remembered(
    read: Callable[[str, _Span], _Read], folder: Path, identity: str, stem: str, span: _Span
) -> _Read:
    """An import that was stopped has left its finished shards in `folder`, each with a note."""
    note = folder / f"{stem}-{identity}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError, DataError):
        shard, largest, counts = msgspec.json.decode(
            note.read_bytes(), type=tuple[Shard, int, dict[str, int]]
        )
        for file in shard.files.values():
            if not file.outside:
                check_sha256(folder, file)
        return shard, largest, Counter(counts | {"resumed": 1})
    shard, largest, found = read(stem, span)
    note.write_bytes(msgspec.json.encode((shard, largest, dict(found))))
    return shard, largest, found


def _edges(file: TokenFile, tokens: NDArray[Any], marks: Marks) -> list[int]:
    edges = [0]
    while (edge := edges[-1] + SHARD_TOKENS) < len(tokens):
        if file.ends is not None:
            edge = int(file.ends[file.ends.searchsorted(edge)])
        elif marks != (None, None):
            blocks = (
                _marked(tokens, at, at + _BLOCK, marks) for at in range(edge, len(tokens), _BLOCK)
            )
            edge = next((int(ends[0]) for ends in blocks if len(ends)), len(tokens))
        if edge == len(tokens):
            break
        edges.append(edge)
    return [*edges, len(tokens)]


def _marked(tokens: NDArray[Any], start: int, stop: int, marks: Marks) -> Ints:
    """The document ends that the separators in a stretch stand for."""
    mark = marks.bos if marks.eos is None else marks.eos
    return np.flatnonzero(tokens[start:stop] == mark) + start + (marks.eos is not None)


def _shard(
    file: TokenFile,
    outside: Outside,
    tokens: NDArray[Any],
    marks: Marks,
    folder: Path,
    stem: str,
    span: _Span,
) -> _Read:
    (start, stop), hashed, largest, found = span, hashlib.sha256(), 0, [np.empty(0, np.int64)]
    hashers = {kind: BlockHasher() for kind in pinned_kinds(KINDS)}
    for at in range(start, stop, _BLOCK):
        block = tokens[at : min(at + _BLOCK, stop)]
        hashed.update(block.data)
        hashers["tokens"].update(block.data)
        largest = max(largest, int(block.max()))
        if file.ends is None and marks != (None, None):
            found.append(_marked(tokens, at, at + len(block), marks))
    if largest >= min(_PLAUSIBLE_IDS, 2 ** (8 * tokens.itemsize - file.signed)):
        raise InputError(
            f"{file.path}, read as {file.dtype}, has the id {largest:,}, which is negative or too "
            "large for any vocabulary. Check --dtype and --format."
        )
    if file.ends is None:
        ends = np.setdiff1d(np.concatenate([*found, [stop]]), [start])
        numbers = np.arange(len(ends))
    else:
        first, last = file.ends.searchsorted(span, "right")
        numbers = first + np.flatnonzero(np.diff(file.ends[first:last], prepend=start))
        ends = file.ends[numbers]
        _check_marks(file, marks, tokens[ends - 1], tokens[np.append(start, ends[:-1])])
    columns: Any = [str(file.path)] * len(ends), (numbers + 1).tolist(), [None] * len(ends)
    if file.origins:
        columns = zip(*(file.origins[number] for number in numbers.tolist()), strict=True)
    sha256, width = hashed.hexdigest(), tokens.itemsize
    place = replace(outside, offset=outside.offset + start * width)
    stored_ends = (ends - start).astype(END).tobytes()
    hashers["ends"].update(stored_ends)
    folder.mkdir(exist_ok=True)
    files = {
        "tokens": File(f"{stem}-{sha256[:16]}.tokens", (stop - start) * width, sha256, place),
        "ends": write_file(folder, stem, "ends", stored_ends),
        "origins": write_file(folder, stem, "origins", encode_origins(0, *columns)),
    }
    if file.mask is not None:
        bits = pack_mask(file.mask[start:stop].view(np.bool_)).tobytes()
        files["mask"] = write_file(folder, stem, "mask", bits)
        hashers["mask"] = BlockHasher()
        hashers["mask"].update(bits)
    files["checksums"] = write_checksums(folder, stem, files, hashers)
    return Shard(len(ends), stop - start, files), largest, Counter(separators=sum(map(len, found)))


def _check_marks(file: TokenFile, marks: Marks, lasts: NDArray[Any], firsts: NDArray[Any]) -> None:
    for role, mark, ids in (("eos", marks.eos, lasts), ("bos", marks.bos, firsts)):
        if mark is not None and (ids != mark).any():
            raise UsageError(
                f"not every document in the index of {file.path} has the {role.upper()} {mark}. "
                f"The index gives the boundaries, so leave out --{role}."
            )


def _check_width(file: TokenFile, sample: NDArray[Any]) -> None:
    """The wrong width can give valid ids, and then only their pattern gives it away."""
    if len(sample) < 256 or file.dtype not in ("uint16", "uint32"):
        return
    if sample[1::2].max() < 4 < sample.max():
        looks = "has next to nothing in every second token, so its tokens look twice as wide"
    elif sample.max() >= 2**16 and (sample % 2**16).max() < 2**12:
        looks = "has ids that look like pairs of small uint16"
    else:
        return
    raise InputError(f"{file.path}, read as {file.dtype}, {looks}. Check --dtype.")
