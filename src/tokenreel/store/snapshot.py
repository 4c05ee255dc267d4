"""A dataset opened at one moment. Since a dataset only grows, a snapshot stays valid."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenreel.errors import DataError, NotFoundError
from tokenreel.store.array import ShardFiles, TokenArray, concatenate, starts_of
from tokenreel.store.files import REPAIR, check_size, read_checked
from tokenreel.store.manifest import SPLITS, Shard, Status
from tokenreel.store.records import Head, read_head
from tokenreel.store.shard import DTYPES, END, KINDS
from tokenreel.values import Value, digest, suggest


class SplitInfo(Value, frozen=True):
    documents: int = 0
    tokens: int = 0
    shards: int = 0


class Info(Value, frozen=True, kw_only=True):
    """What a dataset holds. `vocab_size` is the largest token id plus one."""

    fingerprint: str
    status: Status
    error: str = ""
    dtype: str
    tokenizer: str
    tokenizer_sha256: str
    vocab_size: int
    eos_id: int | None = None
    bos_id: int | None = None
    special_ids: dict[str, int] = {}
    weights: dict[str, float] = {}
    sources: dict[str, dict[str, SplitInfo]] = {}


class SplitData(NamedTuple):
    array: TokenArray
    digests: Sequence[str]  # digests[k] pins the tokens and boundaries of the first k shards


class Snapshot:
    """Opening checks every file's size. Pass the previous snapshot to check only new files."""

    def __init__(self, root: Path, head: Head, previous: "Snapshot | None" = None) -> None:
        self.root, self.head, self.manifest = root, head, head.manifest
        known = previous._splits if previous and previous.head.base == head.base else {}
        check_size(root / self.manifest.tokenizer.file.path, self.manifest.tokenizer.file.size)
        nothing = TokenArray(DTYPES[self.manifest.dtype], [], starts_of([]), starts_of([]))
        self._empty = SplitData(nothing, [_sha256(self.manifest.dtype)])
        self._splits: dict[tuple[str, str], SplitData] = {
            (name, split): self._extended(known.get((name, split), self._empty), shards)
            for name, source in self.manifest.sources.items()
            for split, shards in source.splits.items()
        }

    @classmethod
    def open(cls, root: Path) -> "Snapshot":
        return cls(root, read_head(root))

    def refreshed(self) -> "Snapshot":
        head = read_head(self.root, self.head)
        return self if head is self.head else Snapshot(self.root, head, self)

    def split(self, source: str, split: str) -> SplitData:
        """A split that holds nothing is empty, not missing."""
        if source not in self.manifest.sources:
            hint = suggest(source, self.manifest.sources)
            raise NotFoundError(f"dataset {self.root.name!r} has no source {source!r}. {hint}")
        if split not in SPLITS:
            raise NotFoundError(f"there is no split {split!r}. {suggest(split, SPLITS)}")
        return self._splits.get((source, split), self._empty)

    def tokenizer_json(self) -> bytes:
        return read_checked(self.root, self.manifest.tokenizer.file)

    @functools.cached_property
    def info(self) -> Info:
        manifest, tokenizer = self.manifest, self.manifest.tokenizer
        sources: dict[str, dict[str, SplitInfo]] = {name: {} for name in sorted(manifest.sources)}
        content = []
        for (name, split), (array, digests) in sorted(self._splits.items()):
            sources[name][split] = SplitInfo(array.documents, array.tokens, len(array.shards))
            content.append((name, split, digests[-1]))
        return Info(
            fingerprint=digest([tokenizer.file.sha256, content]),
            status=manifest.status,
            error=manifest.error,
            dtype=manifest.dtype,
            tokenizer=tokenizer.name,
            tokenizer_sha256=tokenizer.file.sha256,
            vocab_size=tokenizer.vocab_size,
            eos_id=tokenizer.eos_id,
            bos_id=tokenizer.bos_id,
            special_ids=tokenizer.special_ids,
            weights=manifest.builds[-1].weights,
            sources=sources,
        )

    def _extended(self, known: SplitData, shards: Sequence[Shard]) -> SplitData:
        new = shards[len(known.array.shards) :]
        if not new:
            return known
        added = TokenArray(
            known.array.dtype,
            [self._checked(shard) for shard in new],
            starts_of([shard.tokens for shard in new]),
            starts_of([shard.documents for shard in new]),
        )
        digests = list(known.digests)
        for shard in new:
            tokens, ends = shard.files["tokens"], shard.files["ends"]
            digests.append(_sha256(digests[-1] + tokens.sha256 + ends.sha256))
        return SplitData(concatenate([known.array, added]), digests)

    def _checked(self, shard: Shard) -> ShardFiles:
        files, width = shard.files, DTYPES[self.manifest.dtype].itemsize
        if (
            not files.keys() >= set(KINDS)
            or not 0 < shard.documents <= shard.tokens
            or files["tokens"].size != shard.tokens * width
            or files["ends"].size != shard.documents * END.itemsize
        ):
            raise DataError(
                f"the manifest of {self.root} is damaged: a shard's counts do not match its "
                f"files. {REPAIR}"
            )
        located = {kind: (f"{self.root}/{file.path}", file.size) for kind, file in files.items()}
        for path, size in located.values():
            check_size(path, size)
        return ShardFiles(located["tokens"], located["ends"], files["ends"].sha256)


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
