"""Adds checksums to a dataset that release 0.1 wrote. Its pinned files are only read."""

import contextlib
import hashlib
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tokenreel.errors import DataError, require
from tokenreel.pool import Pool
from tokenreel.store.checksums import BLOCK, BlockHasher, checksums_of, checksums_size, seed_of
from tokenreel.store.files import REPAIR, check_sha256, read_blocks, sync
from tokenreel.store.manifest import File, Manifest, Shard
from tokenreel.store.records import check_name_of, read_head, record_name, record_numbers
from tokenreel.store.remote.places import Folder, checked_blocks
from tokenreel.store.shard import DTYPES, pinned_kinds, write_checksums
from tokenreel.store.verify import raise_all
from tokenreel.store.writer import Superseded, Writer, own_files


class _Task(NamedTuple):
    root: Path
    staging: Path
    shard: Shard
    earlier: Sequence[str]  # checksums that a killed upgrade may have left for it


def upgrade(root: Path, workers: int) -> int:
    """Gives the number of shards that got checksums. Readers see all of them come at once."""
    while True:
        manifest, last = read_head(root)
        require(
            manifest.status != "building",
            f"{root} is being built, or its build was killed. Finish that, and then upgrade it.",
        )
        lacking = [shard for shard in manifest.shards() if "checksums" not in shard.files]
        tidy = record_numbers(root) == [last] and not (root / "staging").exists()
        if not lacking and tidy and (root / check_name_of(record_name(last))).exists():
            return 0
        with contextlib.closing(Writer(root, last)) as writer:
            try:
                writer.claim(_upgraded(writer, manifest, lacking, workers), None)
                return len(lacking)
            except (Superseded, FileNotFoundError):  # if another writer came first, start again
                if read_head(root).number == last:
                    raise


def _upgraded(writer: Writer, manifest: Manifest, lacking: list[Shard], workers: int) -> Manifest:
    root = writer.root
    if manifest.tokenizer.file and not manifest.parent:
        check_sha256(root, manifest.tokenizer.file)
    earlier: dict[str, list[str]] = {}
    for path in own_files(root):
        if path.endswith(".checksums"):
            earlier.setdefault(_stem(path), []).append(path)

    with Pool(workers) as pool:
        made: dict[str, Future[File]] = {}
        for shard in lacking:
            path = shard.files["ends"].path
            task = _Task(root, writer.staging, shard, earlier.get(_stem(path), ()))
            made[path] = pool.submit(_checksums, task)
        raise_all([future.result for future in made.values()])
    _check_eos(root, manifest)
    for folder in {(root / path).parent for path in made}:
        sync(folder)

    def with_checksums(shard: Shard) -> Shard:
        future = made.get(shard.files["ends"].path)
        return (
            replace(shard, files=shard.files | {"checksums": future.result()}) if future else shard
        )

    return manifest.with_shards(with_checksums)


def _checksums(task: _Task) -> File:
    """Check a shard's files, and put their checksums beside them."""
    root, files = task.root, task.shard.files
    for path in task.earlier:
        if found := _if_its_own(root, task.shard, path):
            return found
    check_sha256(root, files["origins"])
    hashers = {kind: BlockHasher() for kind in pinned_kinds(files)}
    for kind, hasher in hashers.items():
        for block in checked_blocks(Folder(root), files[kind]):
            hasher.update(block)
    folder, _, stem = _stem(files["ends"].path).rpartition("/")
    file = write_checksums(task.staging, stem, files, hashers)
    sync(task.staging / file.path)
    (task.staging / file.path).rename(root / folder / file.path)
    return replace(file, path=f"{folder}/{file.path}")


def _check_eos(root: Path, manifest: Manifest) -> None:
    """The manifest is about to get a checksum too, and nothing else vouches for this field."""
    eos = manifest.tokenizer.eos_id
    shard = next(manifest.shards(), None)
    if shard and eos is not None and not (manifest.imported or manifest.parent):
        dtype = DTYPES[manifest.dtype]
        file = shard.files["tokens"]
        last = np.fromfile(root / file.path, dtype, offset=file.size - dtype.itemsize)
        if last.tolist() != [eos]:
            raise DataError(f"the manifest of {root} is damaged: its eos_id is wrong. {REPAIR}")


def _if_its_own(root: Path, shard: Shard, path: str) -> File | None:
    """Such a file is whole if its name has its hash. Its seeds show which shard it is for."""
    data = (root / path).read_bytes()
    sha256 = hashlib.sha256(data).hexdigest()
    start = 0
    for file in (shard.files[kind] for kind in pinned_kinds(shard.files)):
        first_block = next(read_blocks(root, file))[:BLOCK]
        if not data.startswith(checksums_of(first_block, seed_of(file.sha256)), start):
            return None
        start += checksums_size(file.size)
    return File(path, len(data), sha256) if path.endswith(f"-{sha256[:16]}.checksums") else None


def _stem(path: str) -> str:
    """What the paths of a shard's files start with."""
    return path.rpartition("-")[0]
