"""Finds an imported dataset's token files after they were moved or copied together with it."""

import functools
import os
from pathlib import Path

from msgspec.structs import replace

from tokenreel.store.manifest import Manifest, Shard
from tokenreel.store.watch import Watched


def relocated(root: Path, manifest: Manifest) -> Manifest:
    """Each file is taken from where it now stands to the dataset as it did then, if it is there."""
    *earlier, latest = manifest.builds
    if not manifest.imported or not (former := latest.note("folder")):
        return manifest
    with Watched(root):
        folder = os.path.realpath(root)
    if folder == former:
        return manifest

    @functools.cache
    def now_at(path: str, size: int) -> str:
        moved = os.path.normpath(os.path.join(folder, os.path.relpath(path, former)))
        with Watched(moved):
            return moved if os.path.isfile(moved) and os.path.getsize(moved) == size else path

    def found(shard: Shard) -> Shard:
        file = shard.files["tokens"]
        if not file.outside:
            return shard
        outside = replace(file.outside, path=now_at(file.outside.path, file.outside.size))
        return replace(shard, files=shard.files | {"tokens": replace(file, outside=outside)})

    if not any(file.outside for file in manifest.files()):  # a copy that holds its own tokens
        return manifest
    builds = *earlier, latest.with_notes({"folder": folder})
    return replace(manifest.with_shards(found), builds=builds)
