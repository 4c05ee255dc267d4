"""Writes a dataset's tokens as Megatron or nanoGPT files."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenreel.errors import MismatchError, NotFoundError, UsageError
from tokenreel.store.array import TokenArray
from tokenreel.store.files import damaged, replacing
from tokenreel.store.foreign import megatron
from tokenreel.store.records import read_head
from tokenreel.store.snapshot import Snapshot
from tokenreel.wording import listed

_NANOGPT_NAMES = {"validation": "val"}


def export(
    snapshot: Snapshot, out: Path, format: str, source: str | None, force: bool, drop_masks: bool
) -> Iterator[Path]:
    """Each split of each source, or of one. Gives each file once it is whole."""
    info = snapshot.info
    if info.status != "complete":
        raise MismatchError(f"{snapshot.root} is unfinished ({info.status}). Finish its build.")
    if format == "megatron" and not info.boundaries:
        raise UsageError(
            f"Megatron's index needs the boundaries of documents, and {snapshot.root} has none. "
            "Import its files again with --eos or --bos, or export as nanogpt."
        )
    if source:
        snapshot.split(source, "train")
    sources = [source] if source else list(info.sources)
    if not drop_masks and (masked := [name for name in sources if name in info.masked]):
        raise UsageError(
            f"{format}'s files cannot hold the loss masks of {listed(masked)}, so prompts would be "
            "trained on too. Export another --source, or accept that with --drop-masks."
        )
    stored = megatron.stored_as(info.vocab_size)
    if format == "nanogpt" and len(sources) > 1:
        raise UsageError(f"nanoGPT reads one source. Give --source, one of {listed(sources)}.")
    if format == "nanogpt" and stored != "u2":
        raise UsageError(
            f"nanoGPT's files are uint16, and this vocabulary has {info.vocab_size:,} ids. "
            "Export as megatron."
        )
    arrays = {}
    for name in sources:
        for split in info.sources[name]:
            stem = _NANOGPT_NAMES.get(split, split) if format == "nanogpt" else f"{name}-{split}"
            arrays[out / f"{stem}.bin"] = TokenArray.of(snapshot.split(name, split))
    if not arrays:
        raise NotFoundError(f"{snapshot.root} has no tokens to export.")
    files = read_head((snapshot.parent or snapshot).root).manifest.files()
    own = {Path(file.outside.path) for file in files if file.outside}
    for path in arrays:
        if path.resolve() in own:
            raise UsageError(f"{path} holds this dataset's own tokens. Use another --out.")
        if not force and (path.exists() or path.with_suffix(".idx").exists()):
            raise MismatchError(f"{path} exists already. Use another --out, or --force.")
    out.mkdir(parents=True, exist_ok=True)
    for path, array in arrays.items():
        path.with_suffix(".idx").unlink(missing_ok=True)  # it comes last, and never outlives tokens
        _write_tokens(path, array, stored)
        yield path
        if format == "megatron":
            with replacing(path.with_suffix(".idx")) as file:
                lengths = (np.diff(shard.read_ends(), prepend=0) for shard in array.shards)
                megatron.write_index(file, stored, array.documents, lengths)
            yield path.with_suffix(".idx")


def _write_tokens(path: Path, array: TokenArray, stored: str) -> None:
    with replacing(path) as file:
        for number, shard in enumerate(array.shards):
            read = hashlib.sha256()
            for block, _ in array.documents_in_turn(number):
                read.update(block.data)
                file.write(block.astype(f"<{stored}", copy=False).data)
            if not shard.content.checksums and read.hexdigest() != shard.content.sha256:
                raise damaged(shard.content.path)
