"""What a user asks of a run. Each setting is declared here, once, with its help and its rules.

Flags, the rules for resuming and the features that a run needs are derived from `DECLARED`. Tests
check data.proto, `SettingsArguments` and the docs against it.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_type_hints

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from tokenreel.errors import UsageError, require
from tokenreel.order import EpochEnd
from tokenreel.parsing import parse_count
from tokenreel.values import Value, check_weight

MAX_SEQ_LEN = 2**24
MAX_PIECES = 4096  # max_seq_len over seq_len
MAX_BATCH_ROWS = 2**20
MAX_SOURCES = 10_000
MAX_PHASES = 1_000
MAX_WEIGHTS = 1_000_000  # sources times phases
MAX_LEAVING = 1_024  # sources that run out while others go on: each makes a new mixture
MAX_LISTED_ROWS = 1_000_000
MAX_QUARANTINED = 100_000

LayoutName = Literal["packed", "documents", "bestfit"]
Shuffle = Literal["full", "block", "window", "rotate", "none"]
OnExhausted = Literal["repeat", "renormalize", "stop"]
Length = Annotated[int, Meta(ge=1, le=MAX_SEQ_LEN)]
BatchSize = Annotated[int, Meta(ge=1, le=MAX_BATCH_ROWS)]
_Natural = Annotated[int, Meta(ge=0, le=2**48)]
_Positive = Annotated[int, Meta(ge=1, le=2**48)]
_TokenId = Annotated[int, Meta(ge=0, lt=2**32)]


class Resume(enum.Enum):
    """How a setting may differ from the checkpoint's."""

    SAME = enum.auto()  # not at all
    FREE = enum.auto()  # freely: it changes how rows are presented or found, not which come
    MIXING = enum.auto()  # in its spelling, if it resolves to the same sources and weights
    HASHED = enum.auto()  # not at all, and the checkpoint has only its hash


class About(NamedTuple):
    """What there is to say about a setting, beside its type and default."""

    help: str
    resume: Resume = Resume.SAME
    flag: bool = True  # if not, the commands take it from --settings alone
    shape: bool = False  # it shapes batches, so a run's held-out loaders share it
    added: bool = False  # since 0.1, so a run that sets it needs a feature of its name


class Ramp(NamedTuple):
    """How long a change takes, and the rows in a stair. It is false if that is at once."""

    steps: int | None = None
    tokens: int | None = None
    rows: int | None = None

    def __bool__(self) -> bool:
        return bool(self.steps or self.tokens)

    def check(self, has_weights: bool, global_batch_size: int | None) -> None:
        require(not (self.steps and self.tokens), "give `ramp_steps` or `ramp_tokens`, not both.")
        require(
            not self or has_weights or global_batch_size,
            "a ramp moves the weights or the batch size, so give one. A length changes at once.",
        )
        require(
            not self.rows or (self and global_batch_size),
            "`ramp_rows` needs `global_batch_size`, and `ramp_steps` or `ramp_tokens`.",
        )


class Change(Value, frozen=True):
    """An entry of a schedule: new weights, batch size or length, from a step or a token count.

    With a ramp, the weights and the batch size get there gradually, starting from that point.
    """

    weights: dict[str, float] | None = None
    global_batch_size: BatchSize | None = None
    step: _Natural | None = None
    tokens: int | float | str | None = None
    seq_len: Length | None = None
    ramp_steps: _Positive | None = None
    ramp_tokens: int | float | str | None = None
    ramp_rows: BatchSize | None = None  # what the batch size moves by at each stair

    def __post_init__(self) -> None:
        for name in ("step", "tokens", "ramp_tokens"):
            given = getattr(self, name)
            force_setattr(self, name, parse_count(given) if given else None)
        require(
            self.weights is not None or self.global_batch_size or self.seq_len,
            "each entry needs `weights`, `global_batch_size` or `seq_len`.",
        )
        require(
            bool(self.step) != bool(self.tokens) or (self.ramp and not self.step),
            "each entry needs either `step` or `tokens`, above 0. Only a ramp can start at 0.",
        )
        self.ramp.check(bool(self.weights), self.global_batch_size)
        if self.weights is not None:
            check_weights(self.weights)

    @property
    def ramp(self) -> Ramp:
        return Ramp(self.ramp_steps, int(self.ramp_tokens or 0), self.ramp_rows)


class Settings(Value, frozen=True, kw_only=True):
    """What a run reads, and the shape of its batches. `Loader` and the commands share them.

    >>> settings = Settings(seq_len=2048, global_batch_size=256, shift=True)
    >>> settings.layout, settings.width
    ('packed', 2049)
    """

    seq_len: Annotated[Length, About("The width of a row.", shape=True)]
    global_batch_size: Annotated[BatchSize, About("The rows in a step, over all ranks.")]
    max_seq_len: Annotated[
        Length | None, About("Let seq_len change among the divisors of this.", added=True)
    ] = None
    seed: Annotated[int, Meta(ge=0), About("The seed of the order.")] = 0
    split: Annotated[str, About("The split to read: train, validation or test.")] = "train"
    epoch_end: Annotated[EpochEnd, About("What becomes of an epoch's last rows.")] = "partial"

    layout: Annotated[LayoutName, About("How documents become rows.", shape=True)] = "packed"
    shift: Annotated[bool, About("Give targets in place of labels.", shape=True)] = False
    document_mask: Annotated[bool, About("Keep the documents in a row apart.", shape=True)] = False
    flatten: Annotated[
        bool, About("Join a batch's rows into one, without padding.", Resume.FREE, shape=True)
    ] = False
    pad_id: Annotated[_TokenId | None, About("The id of padding.", Resume.FREE, shape=True)] = None
    pad_multiple: Annotated[
        _Positive, About("Round a batch's width up to a multiple of this.", Resume.FREE, shape=True)
    ] = 8
    crop: Annotated[
        _Natural, About("Drop a seeded prefix of up to this many tokens from each row.")
    ] = 0
    bucket_steps: Annotated[_Natural, About("Group rows by length within this many steps.")] = 0
    mask_repeats: Annotated[
        bool, About("Take rows that repeat a short pattern 32 times out of the loss.", added=True)
    ] = False
    cut_conversations: Annotated[
        bool,
        About("Let rows cut documents that have a loss mask.", Resume.FREE, shape=True, added=True),
    ] = False

    shuffle: Annotated[Shuffle | None, About("The order of each pass over a source.")] = None
    block_rows: Annotated[_Positive, About("The rows in a block or window.")] = 8192
    mix_blocks: Annotated[
        _Positive, About("With the block shuffle, mix rows across this many blocks.", added=True)
    ] = 1
    # No bounds here: msgspec 0.23 crashes on a bounded int in a union with a fixed tuple.
    row_ids: Annotated[
        tuple[int | tuple[str, int], ...] | None,
        About("An epoch is exactly these rows, in this order.", Resume.HASHED, flag=False),
    ] = None
    max_rows: Annotated[_Positive | None, About("Read a fixed subset of this many rows.")] = None

    sources: Annotated[
        dict[str, str] | tuple[str, ...] | None,
        About("The sources to read, such as prose,code or web=fineweb:default.", Resume.MIXING),
    ] = None
    weights: Annotated[
        dict[str, float] | None,
        About("Each source's share of the rows, such as prose=7,code=3.", Resume.MIXING),
    ] = None
    temperature: Annotated[
        float | None, About("Weigh sources by size ** (1 / temperature).", Resume.MIXING)
    ] = None
    schedule: Annotated[
        tuple[Change, ...],
        About("Later weights, batch sizes and lengths, as YAML or a file of it.", Resume.MIXING),
    ] = ()
    on_exhausted: Annotated[OnExhausted, About("What happens when a source runs out.")] = "repeat"
    max_passes: Annotated[
        _Positive | None, About("The passes after which a source is exhausted.")
    ] = None

    follow: Annotated[bool, About("Read a dataset while it is built.")] = False
    allow_unfinished: Annotated[
        bool, About("Read the part of a build that exists now.", Resume.FREE)
    ] = False

    @property
    def width(self) -> int:
        """The most tokens in a row. With `shift` there is one more than the tensors hold."""
        return self.seq_len + self.shift


class SettingsArguments(TypedDict, total=False):
    """The fields of `Settings`, as keyword arguments."""

    seq_len: int
    global_batch_size: int
    max_seq_len: int | None
    seed: int
    split: str
    epoch_end: EpochEnd
    layout: LayoutName
    shift: bool
    document_mask: bool
    flatten: bool
    pad_id: int | None
    pad_multiple: int
    crop: int
    bucket_steps: int
    mask_repeats: bool
    cut_conversations: bool
    shuffle: Shuffle | None
    block_rows: int
    mix_blocks: int
    row_ids: Sequence[int | tuple[str, int]] | None
    max_rows: int | None
    sources: Mapping[str, str] | Sequence[str] | None
    weights: Mapping[str, float] | None
    temperature: float | None
    schedule: Sequence[Mapping[str, Any]]
    on_exhausted: OnExhausted
    max_passes: int | None
    follow: bool
    allow_unfinished: bool


class Declared(NamedTuple):
    """A setting, as `Settings` declares it."""

    about: About
    default: Any
    kind: type  # bool, int or float; str for all that is written as text
    choices: tuple[str, ...]  # empty unless there are only a few


def _declarations() -> dict[str, Declared]:
    hints = get_type_hints(Settings, include_extras=True)
    info = msgspec.inspect.type_info(Settings)
    assert isinstance(info, msgspec.inspect.StructType)
    scalars: dict[type, type] = {
        msgspec.inspect.BoolType: bool,
        msgspec.inspect.IntType: int,
        msgspec.inspect.FloatType: float,
    }
    declared = {}
    for field in info.fields:
        [about] = (note for note in hints[field.name].__metadata__ if isinstance(note, About))
        main = field.type
        if isinstance(main, msgspec.inspect.UnionType):
            main = main.types[0]
        choices = main.values if isinstance(main, msgspec.inspect.LiteralType) else ()
        kind = scalars.get(type(main), str)
        declared[field.name] = Declared(about, field.default, kind, tuple(map(str, choices)))
    return declared


DECLARED = _declarations()


def resumed_as(rule: Resume) -> list[str]:
    """The settings that have a rule for resuming.

    >>> resumed_as(Resume.MIXING)
    ['sources', 'weights', 'temperature', 'schedule']
    """
    return [name for name, setting in DECLARED.items() if setting.about.resume is rule]


def whole_seq_len(settings: Settings) -> int:
    """The length at which rows are cut, shuffled and mixed."""
    return settings.max_seq_len or settings.seq_len


def scheduled_weights(settings: Settings) -> list[dict[str, float]]:
    return [change.weights for change in settings.schedule if change.weights]


def batch_sizes(settings: Settings) -> list[int]:
    """The first global batch size, and those of the schedule."""
    ramp = (change.global_batch_size for change in settings.schedule)
    return [settings.global_batch_size, *filter(None, ramp)]


def check_weights(weights: Mapping[str, float]) -> None:
    for source, weight in weights.items():
        check_weight(source, weight)
    if not any(weights.values()):
        raise UsageError("no source has a weight above zero. Give at least one.")
