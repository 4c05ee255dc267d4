"""A dataset opened at one moment. Since a dataset only grows, a snapshot stays valid."""

import functools
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenreel.arrays import starts_of
from tokenreel.errors import DataError, NotFoundError
from tokenreel.store.array import ShardFiles, TokenArray, concatenate
from tokenreel.store.files import REPAIR, place_of
from tokenreel.store.manifest import SPLITS, File, Shard, Status
from tokenreel.store.mappings import cached_mapping
from tokenreel.store.records import Head, read_head
from tokenreel.store.shard import DTYPES, END, KINDS
from tokenreel.store.stored import StoredFile
from tokenreel.store.tracked import FilePolicy, TrackedFile
from tokenreel.values import Value, digest
from tokenreel.wording import suggest


class SplitInfo(Value, frozen=True):
    """The size of one split of a source."""

    documents: int = 0
    tokens: int = 0
    shards: int = 0


class Info(Value, frozen=True, kw_only=True):
    """What a dataset holds. `vocab_size` is the largest token id plus one."""

    fingerprint: str
    status: Status
    error: str = ""
    dtype: str
    tokenizer: str = ""
    tokenizer_sha256: str = ""
    vocab_size: int
    eos_id: int | None = None
    bos_id: int | None = None
    special_ids: dict[str, int] = {}
    boundaries: bool = False  # whether it is known where documents end
    weights: dict[str, float] = {}
    sources: dict[str, dict[str, SplitInfo]] = {}

    @property
    def tokens(self) -> int:
        return sum(size.tokens for splits in self.sources.values() for size in splits.values())


class SplitData(NamedTuple):
    """One split of a source."""

    array: TokenArray
    digests: Sequence[str]  # digests[k] pins the tokens and boundaries of the first k shards


_ON_SIGHT = FilePolicy()


class Snapshot:
    """A dataset's manifest and files, as they were at one moment.

    Opening checks every file's size. Files that `previous` knows keep their history.
    """

    def __init__(
        self,
        root: Path,
        head: Head,
        policy: FilePolicy = _ON_SIGHT,
        previous: "Snapshot | None" = None,
    ) -> None:
        self.root = root
        self.head = head
        self.manifest = head.manifest
        self._policy = policy
        known = previous._splits if previous and previous.head.base == head.base else {}
        self._earlier: dict[tuple[str, int, str], StoredFile] = {}
        if previous and not known:
            shards = (shard for data in previous._splits.values() for shard in data.array.shards)
            files = (file for shard in shards for file in (shard.tokens, shard.ends, shard.origins))
            self._earlier = {(file.path, file.offset, file.sha256): file for file in files}
        self._hashing = policy._replace(hash_first=True)
        self._check_folder = functools.cache(policy.check_inside)
        definition = self.manifest.tokenizer.file
        self._tokenizer = definition and self._track(definition)
        nothing = TokenArray(DTYPES[self.manifest.dtype], [], starts_of([]), starts_of([]))
        self._empty = SplitData(nothing, [_sha256(self.manifest.dtype)])
        self._splits: dict[tuple[str, str], SplitData] = {
            (name, split): self._extended(known.get((name, split), self._empty), shards)
            for name, source in self.manifest.sources.items()
            for split, shards in source.splits.items()
        }
        self._check_extents()
        if self._earlier:  # a rebuild deleted them, and a mapping would keep their disk space
            cached_mapping.cache_clear()
            self._earlier = {}

    @classmethod
    def open(cls, root: Path, policy: FilePolicy = _ON_SIGHT) -> "Snapshot":
        return cls(root, read_head(root, None, policy), policy)

    def refreshed(self) -> "Snapshot":
        head = read_head(self.root, self.head, self._policy)
        return self if head is self.head else Snapshot(self.root, head, self._policy, self)

    def split(self, source: str, split: str) -> SplitData:
        """A split that holds nothing is empty, not missing."""
        if source not in self.manifest.sources:
            hint = suggest(source, self.manifest.sources)
            raise NotFoundError(f"dataset {self.root.name!r} has no source {source!r}. {hint}")
        check_split(split)
        return self._splits.get((source, split), self._empty)

    def tokenizer_json(self) -> bytes:
        if not self._tokenizer:
            raise NotFoundError(
                f"dataset {self.root.name!r} was imported without a tokenizer. Import it again "
                "with --tokenizer and --force."
            )
        return self._tokenizer.read()

    @functools.cached_property
    def info(self) -> Info:
        manifest, tokenizer = self.manifest, self.manifest.tokenizer
        sources: dict[str, dict[str, SplitInfo]] = {name: {} for name in sorted(manifest.sources)}
        content = []
        for (name, split), (array, digests) in sorted(self._splits.items()):
            sources[name][split] = SplitInfo(array.documents, array.tokens, len(array.shards))
            content.append((name, split, digests[-1]))
        return Info(
            fingerprint=digest([tokenizer.sha256, content]),
            status=manifest.status,
            error=manifest.error,
            dtype=manifest.dtype,
            tokenizer=tokenizer.name,
            tokenizer_sha256=tokenizer.sha256,
            vocab_size=tokenizer.vocab_size,
            eos_id=tokenizer.eos_id,
            bos_id=tokenizer.bos_id,
            special_ids=tokenizer.special_ids,
            boundaries=manifest.boundaries,
            weights=manifest.builds[-1].weights,
            sources=sources,
        )

    def _check_extents(self) -> None:
        """Each build recorded how far it took its sources, so a shard cannot go missing unseen."""
        for build in self.manifest.builds:
            for source, extents in build.ends.items():
                for split, extent in extents.items():
                    starts = self._splits.get((source, split), self._empty).array.token_starts
                    if extent.shards >= len(starts) or starts[extent.shards] != extent.tokens:
                        raise DataError(
                            f"the manifest of {self.root} is damaged: the {split} shards of "
                            f"{source!r} are not those that its build made. {REPAIR}"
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
        tracked = {
            kind: self._track(file, hash_first=kind == "ends") for kind, file in files.items()
        }
        return ShardFiles(
            tracked["tokens"], tracked["ends"], tracked["origins"], shard.line_offset, width
        )

    def _track(self, file: File, hash_first: bool = False) -> StoredFile:
        if self._policy.elsewhere:
            return self._policy.elsewhere(self.root, file)
        path, offset, _ = place_of(self.root, file)
        if self._policy.within and not file.outside:
            self._check_folder(os.path.dirname(path))
        policy = self._hashing if hash_first else self._policy
        known = self._earlier.pop((path, offset, file.sha256), None)
        return known or TrackedFile(self.root, file, policy)


def check_split(split: str) -> None:
    if split not in SPLITS:
        raise NotFoundError(f"there is no split {split!r}. {suggest(split, SPLITS)}")


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
