"""Reads a whole dataset, to prove that it is what its manifest says."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from tokenreel.errors import DataError
from tokenreel.pool import usable_cores
from tokenreel.store.array import TokenArray
from tokenreel.store.files import REPAIR, check_sha256
from tokenreel.store.manifest import Manifest, Shard
from tokenreel.store.ranges.verified import read_range
from tokenreel.store.records import read_head
from tokenreel.store.snapshot import Snapshot

_MOST_NAMED = 20


def verify(root: Path) -> Snapshot:
    """Check every sha256, then every shard's checksums and index. The error names each bad file."""
    manifest = read_head(root).manifest
    raise_all([partial(check_sha256, root, file) for file in manifest.files()], usable_cores())
    snapshot = Snapshot.open(root)
    if snapshot.parent:
        verify(snapshot.parent.root)
    arrays = {key: TokenArray.of(table) for key, table in snapshot.tables.items()}
    raise_all(
        [
            partial(_check_shard, root, manifest, name, shard, arrays[name, split], number)
            for name, source in manifest.sources.items()
            for split, shards in source.splits.items()
            for number, shard in enumerate(shards)
        ],
        usable_cores(),
    )
    return snapshot


def raise_all(checks: Sequence[Callable[[], object]], threads: int = 1) -> None:
    """Run every check, and raise one `DataError` for all that fail."""

    def problem(check: Callable[[], object]) -> str | None:
        try:
            check()
        except DataError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(threads) as pool:
        each = pool.map if threads > 1 else map
        problems = list(dict.fromkeys(filter(None, each(problem, checks))))
    if len(problems) > _MOST_NAMED:
        problems[_MOST_NAMED:] = [f"{len(problems) - _MOST_NAMED:,} more files are bad."]
    if problems:
        raise DataError("\n".join(problems))


def _check_shard(
    root: Path, manifest: Manifest, source: str, shard: Shard, array: TokenArray, number: int
) -> None:
    def require(holds: object, kind: str, otherwise: str) -> None:
        if not holds:
            raise DataError(f"{root / shard.files[kind].path} is wrong: {otherwise}. {REPAIR}")

    if manifest.parent:  # whose own check has covered the tokens
        documents = np.arange(*array.document_starts[number : number + 2])
        picks = array.stored_starts(documents)
        starts, stops = array.stored.document_spans(array.stored.document_at(picks))
        whole = np.diff(array.shards[number].read_ends(), prepend=0) == stops - starts
        require(((picks == starts) & whole).all(), "picks", "it does not pick whole documents")
        return
    tokenizer = manifest.tokenizer
    firsts, lasts = [], []
    for tokens, edges in array.documents_in_turn(number):
        require(tokens.max() < tokenizer.vocab_size, "tokens", "it has an id beyond the vocabulary")
        firsts.append(tokens[edges[:-1]])
        lasts.append(tokens[edges[1:] - 1])
    inner = slice(1, -1) if manifest.imported else slice(None)  # a file may start or end anywhere
    if not _has_our_marks(manifest, source):
        inner = slice(0)
    if tokenizer.eos_id is not None:
        require(
            (np.concatenate(lasts)[inner] == tokenizer.eos_id).all(),
            "ends",
            "a document lacks its EOS",
        )
    if tokenizer.bos_id is not None and not (manifest.imported and tokenizer.eos_id is not None):
        require(
            (np.concatenate(firsts)[inner] == tokenizer.bos_id).all(),
            "ends",
            "a document lacks its BOS",
        )
    if mask := array.shards[number].mask:
        read_range(mask, 0, mask.size)  # for its checksums
    origins = sum(len(run.lines) for run in array.shards[number].origins().runs())
    require(origins == shard.documents, "origins", "it does not list every document")


def _has_our_marks(manifest: Manifest, source: str) -> bool:
    """Whether a source's documents must have the EOS and BOS. A copy's may come from anywhere."""
    given = manifest.sources[source].counts.get("given_ids")
    return not (manifest.selection or source in manifest.masked or given)
