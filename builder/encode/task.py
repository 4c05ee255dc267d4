"""What a worker is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenreel.builder.fields import FirstSeen
from tokenreel.builder.inputs.records import Broken
from tokenreel.builder.schedule.units import Piece
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import TokenreelError
from tokenreel.store.manifest import Masking, Shard, Split, TokenizerInfo

MOST_LISTED = 10  # of a source's skipped records; the rest are only counted


class Task(NamedTuple):
    root: Path
    bucket: str | None  # where the shards go, if not under `root`
    folder: Path
    name: str  # of the source
    number: int
    pieces: list[Piece]
    source: SourceRecipe
    feed: Split
    tokenizer: TokenizerInfo
    masking: Masking | None
    seed: int
    validation: float
    test: float
    skip_broken: bool
    limits: Mapping[Split, int]  # a split takes documents while it has fewer tokens than this

    def folder_of(self, outcome: int) -> Path:
        """Each has its own, since two may have a file of the same name and content."""
        return self.folder / str(outcome) if outcome else self.folder


class Fault(NamedTuple):
    piece: int
    number: int
    broken: Broken


class Outcome(NamedTuple):
    """What one commit holds. A unit has one, unless its piece has a `shard_size`."""

    shards: dict[Split, Shard]
    counts: dict[str, int]
    readings: list[tuple[int, str]]  # for each piece begun: the items read, and their hash
    complete: bool  # False if it ends inside the last of those pieces
    skipped: Sequence[Fault] = ()  # the first few
    doubts: Sequence[Fault] = ()  # the first of each kind
    first_values: Sequence[FirstSeen] = ()
    failure: Fault | TokenreelError | None = None

    @classmethod
    def failed(cls, failure: Fault | TokenreelError) -> "Outcome":
        return cls({}, {}, [], complete=False, failure=failure)
