"""A dataset opened at one moment. Since a dataset only grows, a snapshot stays valid."""

import functools
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from tokenreel.errors import DataError, NotFoundError
from tokenreel.store.checksums import checksums_size
from tokenreel.store.fields import column_type, kinds_by_name
from tokenreel.store.files import REPAIR
from tokenreel.store.manifest import SPLITS, Commit, End, Extent, Manifest, Source, Status
from tokenreel.store.masks import mask_size
from tokenreel.store.opener import Opener
from tokenreel.store.parents import open_parent, pinned_prefixes
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.ranges.local import release_files
from tokenreel.store.ranges.mappings import LEAST_COUNTED
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.records import Mark, apply_records, read_records
from tokenreel.store.shard import DTYPES, END
from tokenreel.store.summaries import Summary, load_summary, making_summary, save_summary
from tokenreel.store.table import PackedShards, ShardTable, Tables
from tokenreel.store.watch import working
from tokenreel.values import Value, digest
from tokenreel.wording import suggest

FEW_SHARDS = 2000  # up to this, whoever reads the manifest looks at every file
_LEAST_SUMMARIZED = 100  # shards; above this it keeps a summary, and later openings use that
_USUAL_ORIGIN_SIZE = 50  # bytes for a document


class SplitInfo(Value, frozen=True):
    """The size of one split of a source."""

    documents: int = 0
    tokens: int = 0
    shards: int = 0


class Info(Value, frozen=True, kw_only=True):
    """What a dataset holds. `vocab_size` is the largest token id plus one."""

    fingerprint: str
    status: Status | Literal["stopped"]  # which is "building", with no builder alive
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
    masked: tuple[str, ...] = ()  # the sources that have loss masks
    unfinished: dict[str, dict[str, SplitInfo]] = {}  # the part of `sources` that no build finished

    @property
    def tokens(self) -> int:
        return sum(size.tokens for splits in self.sources.values() for size in splits.values())


_ON_SIGHT = FilePolicy()


class Snapshot:
    """A dataset's manifest and files, as they were at one moment.

    `header` is the manifest without its shards and receipts. `split` gives the shards.
    """

    parent: "Snapshot | None" = None  # if it is a view

    def __init__(self, opener: Opener, mark: Mark, header: Manifest, tables: Tables) -> None:
        self.root = opener.root
        self.header = header
        self.elsewhere = opener.policy.elsewhere
        self._opener = opener
        self._mark = mark
        self.tables = tables
        self._empty = ShardTable(PackedShards.empty(header), header.dtype, opener)
        token_size = DTYPES[header.dtype].itemsize
        size = sum(int(table.token_starts[-1]) for table in tables.values()) * token_size
        documents = sum(int(table.document_starts[-1]) for table in tables.values())
        masked = (table for (source, _), table in tables.items() if source in header.masked)
        masks = mask_size(sum(int(table.token_starts[-1]) for table in masked))
        if header.parent:
            size = documents * END.itemsize  # of its picks
        opener.mapped_size = size + 2 * LEAST_COUNTED * _count(tables)
        opener.kind_sizes = {
            "checksums": checksums_size(size + documents * END.itemsize),
            "ends": documents * END.itemsize,
            "picks": documents * END.itemsize,
            "mask": masks,
            "origins": documents * _USUAL_ORIGIN_SIZE,
            "tokenizer": 0,
        }
        tokenizer = None if header.parent else header.tokenizer.file
        self._tokenizer = tokenizer and opener.file(tokenizer, "tokenizer")

    @classmethod
    def open(cls, root: Path, policy: FilePolicy = _ON_SIGHT) -> "Snapshot":
        """With few shards, this checks every file's size. Otherwise reading finds a bad file."""
        return cls._open_alone(root, policy)._with_parent()

    @classmethod
    def _open_alone(cls, root: Path, policy: FilePolicy) -> "Snapshot":
        opener = Opener(root, policy)
        if not (summary := load_summary(root)):
            # A node's ranks start together, and one reads for all.
            with working(f"reading the manifest of {root}"), making_summary(root):
                if not (summary := load_summary(root)):
                    return cls._read(opener, None)
        header = summary.header
        tables = {
            (source, split): ShardTable(packed, header.dtype, opener)
            for source, split, packed in summary.splits
        }
        return cls._read(opener, cls(opener, summary.mark, header, tables))

    @property
    def version(self) -> Hashable:
        """It differs for any other dataset, and after any change to this one."""
        return self.root, self._mark

    @property
    def unchecked(self) -> int:
        """How many shards have no checksums."""
        if self.parent:
            return self.parent.unchecked
        return sum(table.packed.unchecked for table in self.tables.values())

    @property
    def advice(self) -> str:
        """What to say of a dataset that has such shards."""
        if self.parent:
            return self.parent.advice
        return (
            f"{self.unchecked:,} shards of {self.root.name!r} have no checksums, so damage may go "
            "unseen. Add them with `tokenreel upgrade`."
        )

    def refreshed(self) -> "Snapshot":
        return self._read(self._opener, self)._with_parent()

    def _with_parent(self) -> "Snapshot":
        """A view, with its parent as that is now."""
        if not (pin := self.header.parent):
            return self
        known = self.parent

        def read(root: Path, policy: FilePolicy) -> Snapshot:
            return self._read(known._opener, known) if known else self._open_alone(root, policy)

        parent = open_parent(self.root, pin, self._opener.policy, read)
        if parent is known:
            return self
        prefixes = pinned_prefixes(self.root, self.header, parent.header, parent.tables)
        tables = {key: table.picking_from(prefixes) for key, table in self.tables.items()}
        view = Snapshot(self._opener, self._mark, self.header, tables)
        view.parent = parent
        return view

    def check_sizes(self) -> None:
        """Refuse a dataset that lacks a file, or has one of the wrong size."""
        self._check_sizes(since={})

    @classmethod
    def _read(cls, opener: Opener, known: "Snapshot | None") -> "Snapshot":
        since = known._mark if known else None
        manifest, added, mark = read_records(opener.root, since, opener.policy)
        if manifest:
            before: Tables = {}
        else:
            assert known
            if not added:
                return known
            manifest, before = known.header, known.tables
        snapshot = cls(opener, mark, *_grown(opener, manifest, before, added))
        snapshot._check_extents()
        replaced = known and not before  # a whole manifest has come since
        if replaced and opener.keep_only(_entries(snapshot.tables)):
            release_files()
        new_shards = _count(snapshot.tables) - _count(before)
        if new_shards <= FEW_SHARDS:
            snapshot._check_sizes(since=before)
        if new_shards > _LEAST_SUMMARIZED:
            splits = [(*key, table.packed) for key, table in snapshot.tables.items()]
            save_summary(opener.root, Summary(mark, snapshot.header, splits))
        return snapshot

    def split(self, source: str, split: str) -> ShardTable:
        """A split that holds nothing is empty, not missing."""
        if source not in self.header.sources:
            hint = suggest(source, self.header.sources)
            raise NotFoundError(f"dataset {self.root.name!r} has no source {source!r}. {hint}")
        check_split(split)
        return self.tables.get((source, split), self._empty)

    def tokenizer_json(self) -> bytes:
        if self.parent:
            return self.parent.tokenizer_json()
        if not self._tokenizer:
            raise NotFoundError(
                f"dataset {self.root.name!r} was imported without a tokenizer. Import it again "
                "with --tokenizer and --force."
            )
        return self._tokenizer.read()

    @functools.cached_property
    def info(self) -> Info:
        manifest, tokenizer = self.header, self.header.tokenizer
        sources: dict[str, dict[str, SplitInfo]] = {name: {} for name in sorted(manifest.sources)}
        unfinished: dict[str, dict[str, SplitInfo]] = {}
        content = []
        for (name, split), table in sorted(self.tables.items()):
            sources[name][split] = _size_from(table, 0)
            if (finished := self.finished_shards(name, split)) < len(table):
                unfinished.setdefault(name, {})[split] = _size_from(table, finished)
            content.append((name, split, table.digest(len(table))))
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
            masked=tuple(sorted(manifest.masked)),
            unfinished=unfinished,
        )

    @property
    def field_types(self) -> dict[str, str]:
        """Each field's type, by its name. A view has its parent's."""
        kinds = kinds_by_name((self.parent or self).header.sources.values())
        return {name: column_type(seen) or "text" for name, seen in kinds.items()}

    @property
    def finished_fingerprint(self) -> str:
        """As it was before an unfinished append."""
        content = [
            (name, split, table.digest(shards))
            for (name, split), table in sorted(self.tables.items())
            if (shards := self.finished_shards(name, split))
        ]
        return digest([self.header.tokenizer.sha256, content])

    def finished_shards(self, source: str, split: str) -> int:
        """How many a new run reads, unless it asks for unfinished ones."""
        if self.header.status == "complete":
            return len(self.split(source, split))
        build = self.header.finished_build
        ends = build.ends.get(source, {}) if build else {}
        return next((extent.shards for key, extent in ends.items() if key == split), 0)

    def _check_extents(self) -> None:
        """Each build recorded how far it took its sources, so a shard cannot go missing unseen."""
        for build in self.header.builds:
            for source, extents in build.ends.items():
                for split, extent in extents.items():
                    starts = self.tables.get((source, split), self._empty).token_starts
                    if extent.shards >= len(starts) or starts[extent.shards] != extent.tokens:
                        raise DataError(
                            f"the manifest of {self.root} is damaged: the {split} shards of "
                            f"{source!r} are not those that its build made. {REPAIR}"
                        )

    def _check_sizes(self, since: Tables) -> None:
        if self._tokenizer:
            self._tokenizer.check_size()
        new = [
            (table, shard)
            for key, table in self.tables.items()
            for shard in range(len(since.get(key, ())), len(table))
        ]
        in_flight(lambda place: place[0][place[1]].check_sizes(), new)


def _grown(
    opener: Opener, manifest: Manifest, before: Tables, added: list[Commit | End]
) -> tuple[Manifest, Tables]:
    """The header and tables after some records. The manifest lacks the shards in `before`."""
    manifest = apply_records(opener.root, manifest, added)
    dtype = manifest.dtype
    tables = dict(before)
    for name, source in manifest.sources.items():
        for split, shards in source.splits.items():
            if (name, split) not in tables:
                tables[name, split] = ShardTable(PackedShards.empty(manifest), dtype, opener)
            if shards:
                tables[name, split] = tables[name, split].extended(manifest, shards)
    ended = {
        record.source: {
            split: Extent(len(table), int(table.token_starts[-1]))
            for split in SPLITS
            if (table := tables.get((record.source, split))) is not None
        }
        for record in added
        if isinstance(record, End)
    }
    *earlier, build = manifest.builds
    builds = *earlier, replace(build, ends=build.ends | ended)
    sources = {name: Source(counts=source.counts) for name, source in manifest.sources.items()}
    return replace(manifest, sources=sources, builds=builds), tables


def _size_from(table: ShardTable, first: int) -> SplitInfo:
    return SplitInfo(
        documents=int(table.document_starts[-1] - table.document_starts[first]),
        tokens=int(table.token_starts[-1] - table.token_starts[first]),
        shards=len(table) - first,
    )


def _count(tables: Tables) -> int:
    return sum(map(len, tables.values()))


def _entries(tables: Tables) -> Iterator[bytes]:
    return (table.entry(shard) for table in tables.values() for shard in range(len(table)))


def check_split(split: str) -> None:
    if split not in SPLITS:
        raise NotFoundError(f"there is no split {split!r}. Choose from: {', '.join(SPLITS)}.")
