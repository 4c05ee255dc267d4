"""What a dataset holds, and the records that add to it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from tokenreel.values import NAME, Value, digest

FORMAT = 1  # of every dataset that release 0.1 reads rightly
LATEST_FORMAT = 2

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
Status = Literal["building", "failed", "cancelled", "complete"]
# Format 1 gains no keys, so these are kept among a build's `revisions`. See docs/format.md.
Note = Literal["cuts", "folder", "command", "store", "before"]
_PASSING_NOTES: tuple[Note, ...] = ("folder", "command", "store", "before")  # end with a build
_NOTE = "tokenreel:"
Dtype = Literal["uint8", "uint16", "uint32", "uint64"]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**60)]
SourceName = Annotated[str, msgspec.Meta(pattern=f"^{NAME.pattern}$")]
# No part of a path starts with a dot, so none leads out of the dataset.
_RelativePath = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.+-]*(/\w[\w.+-]*)*$")]


class Outside(Value, frozen=True):
    """Where imported tokens are: from `offset` on, in a file that had this size and time."""

    path: Annotated[str, msgspec.Meta(pattern=r"^/[^\x00]*$")]
    offset: Count
    size: Count
    mtime_ns: int


class File(Value, frozen=True, omit_defaults=True):
    """One of a dataset's files."""

    path: _RelativePath
    size: Count
    sha256: Annotated[str, msgspec.Meta(min_length=64, max_length=64)]
    outside: Outside | None = None  # if set, there is nothing at `path` until the dataset is copied


class Shard(Value, frozen=True):
    """Some whole documents of one split, and their files."""

    documents: Count
    tokens: Count
    files: dict[str, File]  # by kind, such as tokens, ends and origins
    line_offset: Count = 0  # added to the line numbers in its origins


class Source(Value, frozen=True):
    """A named body of documents: its shards, and the record of what was read for them."""

    splits: dict[Split, tuple[Shard, ...]] = {}
    receipts: dict[Split, tuple[File, ...]] = {}  # one for each unit, by the inputs it read
    counts: dict[str, Count] = {}  # records read, and what became of them


class TokenizerInfo(Value, frozen=True):
    """The tokenizer that a dataset's ids belong to."""

    name: str
    file: File | None  # an import may have none
    library: str
    vocab_size: Count  # the largest id plus one
    eos_id: Count | None  # ends every document, unless None
    bos_id: Count | None  # starts every document, unless None
    special_ids: dict[str, Count]

    @property
    def sha256(self) -> str:
        return self.file.sha256 if self.file else ""


class Extent(Value, frozen=True):
    """How much of a split there was when a build finished it."""

    shards: Count
    tokens: Count


class Build(Value, frozen=True):
    """One recipe applied to the dataset."""

    id: str  # a hash of the recipe, the tokenizer, the inputs and the build before
    inputs_sha256: str  # of their names, sizes and stamps
    recipe: dict[str, Any]
    recipe_sha256: str
    sources: tuple[SourceName, ...]
    revisions: dict[str, str] = {}  # the commit that each Hub dataset is pinned to, and the notes
    weights: dict[str, float] = {}
    budgets: dict[str, dict[Split, Count]] = {}
    ends: dict[str, dict[Split, Extent]] = {}  # a source appears once it is finished

    @property
    def finished(self) -> bool:
        return self.ends.keys() >= set(self.sources)

    @property
    def hub_commits(self) -> dict[str, str]:
        return {key: commit for key, commit in self.revisions.items() if not key.startswith(_NOTE)}

    def note(self, name: Note) -> str:
        """Or "" if it has none."""
        return self.revisions.get(_NOTE + name, "")

    def with_notes(self, notes: Mapping[Note, str]) -> "Build":
        """An empty one is removed."""
        revisions = self.revisions | {_NOTE + name: text for name, text in notes.items()}
        return replace(self, revisions={key: text for key, text in revisions.items() if text})

    def without_passing_notes(self) -> "Build":
        """As it stands in a complete dataset."""
        return self.with_notes(dict.fromkeys(_PASSING_NOTES, ""))


class ParentSplit(Value, frozen=True):
    """The first shards of one split of a view's parent."""

    source: SourceName
    split: Split
    shards: Count
    digest: str


class Parent(Value, frozen=True):
    """The dataset that has a view's tokens. Picks count through its `splits`, end to end."""

    path: Annotated[str, msgspec.Meta(pattern=r"^[^/\x00][^\x00]*$")]  # from the view's folder
    splits: Annotated[tuple[ParentSplit, ...], msgspec.Meta(min_length=1)]

    @property
    def digest(self) -> str:
        return digest([[pinned.source, pinned.split, pinned.digest] for pinned in self.splits])


class ChatTemplate(Value, frozen=True):
    """What a source's conversations were rendered with."""

    texts: dict[str, str]  # Jinja, by name: "default", and perhaps "tool_use"
    tokens: dict[str, str]  # its variables that name special tokens, such as bos_token


class Masking(Value, frozen=True, omit_defaults=True):
    """What is known of a source that has loss masks."""

    max_tokens: Count | None = None  # no document with a mask is longer
    chat_template: ChatTemplate | None = None


class Commit(Value, frozen=True, tag_field="record", tag="commit"):
    """One unit's results."""

    source: SourceName
    feed: Split
    receipt: File
    shards: dict[Split, Shard]
    counts: dict[str, Count]


class End(Value, frozen=True, tag_field="record", tag="end"):
    """The latest build adds nothing more to a source."""

    source: SourceName


class Manifest(Value, frozen=True, tag_field="record", tag="manifest"):
    """All that a dataset holds. Later `Commit` and `End` records add to it."""

    format: int
    status: Status
    error: str
    dtype: Dtype
    tokenizer: TokenizerInfo
    builds: Annotated[tuple[Build, ...], msgspec.Meta(min_length=1)]
    sources: dict[SourceName, Source]
    imported: bool = False
    boundaries: bool = True  # if not, each shard stands as one document
    parent: Parent | msgspec.UnsetType = msgspec.UNSET  # only a view has one
    masks: dict[SourceName, Masking] | msgspec.UnsetType = msgspec.UNSET

    @property
    def masked(self) -> dict[str, Masking]:
        """The sources that have loss masks."""
        return self.masks or {}

    def with_masks(self, masks: dict[str, Masking]) -> "Manifest":
        """In the oldest format that can say so."""
        format = LATEST_FORMAT if masks or self.parent else FORMAT
        return replace(self, format=format, masks=masks or msgspec.UNSET)

    @property
    def selection(self) -> dict[str, Any]:
        """How `tokenreel select` made it. Empty for any other dataset."""
        return dict(self.builds[0].recipe.get("select", {}))

    @property
    def finished_build(self) -> Build | None:
        """The latest build, or while that is adding to the dataset, the last that finished."""
        if self.status == "complete":
            return self.builds[-1]
        return next((build for build in reversed(self.builds[:-1]) if build.finished), None)

    def files(self) -> Iterator[File]:
        if self.tokenizer.file and not self.parent:
            yield self.tokenizer.file
        for source in self.sources.values():
            for receipts in source.receipts.values():
                yield from receipts
        for shard in self.shards():
            yield from shard.files.values()

    def shards(self) -> Iterator[Shard]:
        for source in self.sources.values():
            for shards in source.splits.values():
                yield from shards

    def with_shards(self, change: Callable[[Shard], Shard]) -> "Manifest":
        def changed(source: Source) -> Source:
            splits = {split: tuple(map(change, shards)) for split, shards in source.splits.items()}
            return replace(source, splits=splits)

        return replace(self, sources={name: changed(s) for name, s in self.sources.items()})

    def after(self, records: Sequence[Commit | End]) -> "Manifest":
        """This manifest with later records applied, in one pass however many there are."""
        commits: dict[str, list[Commit]] = {}
        for record in records:
            if isinstance(record, Commit):
                commits.setdefault(record.source, []).append(record)
        sources = self.sources | {
            name: _grown(self.sources[name], added) for name, added in commits.items()
        }
        ended = [record.source for record in records if isinstance(record, End)]
        ends = self.builds[-1].ends | {name: _extents(sources[name]) for name in ended}
        build = replace(self.builds[-1], ends=ends)
        return replace(self, sources=sources, builds=(*self.builds[:-1], build))


def _grown(source: Source, commits: list[Commit]) -> Source:
    splits = {split: list(shards) for split, shards in source.splits.items()}
    receipts = {feed: list(files) for feed, files in source.receipts.items()}
    counts = Counter(source.counts)
    for commit in commits:
        counts.update(commit.counts)
        receipts.setdefault(commit.feed, []).append(commit.receipt)
        for split, shard in commit.shards.items():
            splits.setdefault(split, []).append(shard)
    return Source(
        {split: tuple(shards) for split, shards in splits.items()},
        {feed: tuple(files) for feed, files in receipts.items()},
        dict(counts),
    )


def _extents(source: Source) -> dict[Split, Extent]:
    return {
        split: Extent(len(shards), sum(shard.tokens for shard in shards))
        for split, shards in source.splits.items()
    }
