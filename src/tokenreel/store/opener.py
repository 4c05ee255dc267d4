"""Turns a shard's entry into files that can be read."""

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tokenreel.arrays import Ints
from tokenreel.errors import DataError
from tokenreel.store.checksums import checksums_size, seed_of
from tokenreel.store.entries import Entry, decode_entry
from tokenreel.store.files import REPAIR
from tokenreel.store.manifest import File
from tokenreel.store.origins import OriginsFile
from tokenreel.store.ranges.choice import access_to, read_with
from tokenreel.store.ranges.local import LocalFile
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.ranges.stored import Checksums, Readable, StoredFile
from tokenreel.store.ranges.tracked import TrackedFile
from tokenreel.store.ranges.verified import read_range
from tokenreel.store.shard import END, PINNED

_MOST_RECENT = 2048  # shards that are kept open, apart from those that are tracked


@dataclass(eq=False, slots=True)
class ShardFiles:
    """The files of one shard."""

    content: StoredFile  # its tokens, or in a view, its picks
    ends: StoredFile
    mask: StoredFile | None
    entry: Entry
    token_size: int
    opener: "Opener"

    def read_ends(self) -> Ints:
        return read_ends(self.ends, self.entry.length)

    def read_picks(self) -> Ints:
        return read_range(self.content, 0, self.content.size).view(END)

    def open(self, kind: str) -> StoredFile | None:
        """One of the files that no batch needs, if the shard has it."""
        file = self.entry.file(kind)
        return self.opener.file(file, kind) if file else None

    def origins(self) -> OriginsFile:
        """A view's shards have none of their own."""
        file = self.open("origins")
        assert file
        return OriginsFile(file, self.entry.line_offset)

    def check_sizes(self) -> None:
        for file in filter(None, (self.content, self.ends, self.mask, self.open("origins"))):
            file.check_size()
        if self.content.checksums:
            self.content.checksums.file.check_size()


def read_ends(file: StoredFile, tokens: int) -> Ints:
    """All the document ends of a shard that has this many tokens."""
    ends = read_range(file, 0, file.size).view(END)
    if ends[0] <= 0 or ends[-1] != tokens or (ends[1:] <= ends[:-1]).any():
        raise not_rising(file)
    return ends


def not_rising(file: Readable) -> DataError:
    return DataError(
        f"{file.path} is wrong: its document ends do not rise to the shard's length. {REPAIR}"
    )


class Opener:
    """Opens the files of one dataset, for all its snapshots. That takes no system call."""

    def __init__(self, root: Path, policy: FilePolicy) -> None:
        self.root = root
        self.policy = policy
        self.mapped_size = 0  # what all its tokens would take of the room for mappings
        self.kind_sizes: dict[str, int] = {}  # about what all its ends, or checksums, take
        self._read_with = read_with()
        self._check_inside = functools.cache(policy.check_inside)
        self._tracked: dict[bytes, ShardFiles] = {}  # these remember what they have seen
        self._recent: dict[bytes, ShardFiles] = {}

    def shard(self, entry: bytes, token_size: int) -> ShardFiles:
        if found := self._recent.get(entry) or self._tracked.get(entry):
            return found
        shard = self._open_shard(entry, token_size)
        if isinstance(shard.content, TrackedFile):
            return self._tracked.setdefault(entry, shard)
        if len(self._recent) >= _MOST_RECENT:
            self._recent = {}
        self._recent[entry] = shard
        return shard

    def keep_only(self, entries: Iterable[bytes]) -> bool:
        """Forget the shards that a rebuild has deleted. Gives whether any had been opened."""
        opened = self._tracked.keys() | self._recent.keys()
        gone = opened.difference(entries) if opened else opened
        for entry in gone:
            self._tracked.pop(entry, None)
            self._recent.pop(entry, None)
        return bool(gone)

    def file(self, file: File, kind: str = "", tracked: bool = False) -> StoredFile:
        """`tracked` is for tokens and ends that have no checksums."""
        policy = self.policy
        if elsewhere := policy.elsewhere:
            kind_size = self.kind_sizes.get(kind)
            return elsewhere.whole(file) if tracked else elsewhere.ranged(file, kind_size)
        hashed = policy.hash_first or (tracked and kind == "ends")  # which is small
        if tracked or hashed:
            opened: LocalFile = TrackedFile(self.root, file, policy, hashed)
        else:
            opened = LocalFile(self.root, file, policy)
        folder = opened.path.rpartition(os.sep)[0]
        if policy.within:
            self._check_inside(opened.path if file.outside else folder, bool(file.outside))
        opened.access = access_to(self._read_with, folder, self.mapped_size)
        return opened

    def _open_shard(self, data: bytes, token_size: int) -> ShardFiles:
        entry = decode_entry(data)
        listed = entry.file("checksums")
        checksums = self.file(listed, "checksums") if listed else None
        pinned = {}
        start = 0  # in the checksums
        for kind in PINNED:
            if file := entry.file(kind):
                opened = pinned[kind] = self.file(file, kind, tracked=not checksums)
                if checksums:
                    opened.checksums = Checksums(checksums, start, seed_of(file.sha256))
                    start += checksums_size(file.size)
        content = pinned.get("tokens") or pinned["picks"]
        return ShardFiles(content, pinned["ends"], pinned.get("mask"), entry, token_size, self)
