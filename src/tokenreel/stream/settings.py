"""What a user asks of a run. docs/loader.md describes each setting."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec.structs import force_setattr

from tokenreel.errors import UsageError
from tokenreel.order.timeline import EpochEnd
from tokenreel.parsing import parse_count, read_mapping
from tokenreel.values import Value, check_weight, convert, plain
from tokenreel.wording import suggest

MAX_SEQ_LEN = 2**24
MAX_BATCH_ROWS = 2**20
MAX_SOURCES = 10_000
MAX_PHASES = 1_000
MAX_WEIGHTS = 1_000_000  # sources times phases
MAX_LEAVING = 1_024  # sources that run out while others go on: each makes a new mixture
MAX_LISTED_ROWS = 1_000_000
MAX_QUARANTINED = 100_000

Layout = Literal["packed", "documents", "bestfit"]
Shuffle = Literal["full", "block", "window", "rotate", "none"]
OnExhausted = Literal["repeat", "renormalize", "stop"]
_Natural = Annotated[int, msgspec.Meta(ge=0, le=2**48)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**48)]


class Change(Value, frozen=True):
    """New weights or a new batch size, from a step, or once a token count is reached."""

    weights: dict[str, float] | None = None
    global_batch_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH_ROWS)] | None = None
    step: _Positive | None = None
    tokens: int | float | str | None = None

    def __post_init__(self) -> None:
        changes = self.weights is not None or self.global_batch_size
        if (self.step is None) == (self.tokens is None) or not changes:
            raise UsageError(
                "each entry needs `weights` or `global_batch_size`, and either `step` or `tokens`."
            )
        if self.tokens is not None:
            force_setattr(self, "tokens", parse_count(self.tokens))
        if self.weights is not None:
            check_weights(self.weights)


class Settings(Value, frozen=True, kw_only=True):
    """A run's settings, written once for `Loader`, `tokenreel train` and `tokenreel plan`."""

    seq_len: Annotated[int, msgspec.Meta(ge=1, le=MAX_SEQ_LEN)]
    global_batch_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH_ROWS)]
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0
    split: str = "train"
    epoch_end: EpochEnd = "partial"

    layout: Layout = "packed"
    shift: bool = False
    document_mask: bool = False
    flatten: bool = False
    pad_id: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None = None
    pad_multiple: _Positive = 8
    crop: _Natural = 0
    bucket_steps: _Natural = 0

    shuffle: Shuffle | None = None
    block_rows: _Positive = 8192
    # No bounds here: msgspec 0.23 crashes on a bounded int in a union with a fixed tuple.
    row_ids: tuple[int | tuple[str, int], ...] | None = None
    max_rows: _Positive | None = None

    sources: dict[str, str] | tuple[str, ...] | None = None
    weights: dict[str, float] | None = None
    temperature: float | None = None
    schedule: tuple[Change, ...] = ()
    on_exhausted: OnExhausted = "repeat"
    max_passes: _Positive | None = None

    follow: bool = False
    allow_unfinished: bool = False

    @property
    def width(self) -> int:
        """The most tokens in a row. With `shift` there is one more than the tensors hold."""
        return self.seq_len + self.shift


def scheduled_weights(settings: Settings) -> list[dict[str, float]]:
    return [change.weights for change in settings.schedule if change.weights]


def batch_sizes(settings: Settings) -> list[int]:
    """The first global batch size, and those of the schedule."""
    ramp = (change.global_batch_size for change in settings.schedule)
    return [settings.global_batch_size, *filter(None, ramp)]


def named_sources(settings: Settings) -> dict[str, str]:
    """Each chosen source's name in this run, and its `SOURCE` or `DATASET:SOURCE`."""
    if isinstance(settings.sources, dict):
        return settings.sources
    named: dict[str, str] = {}
    for reference in settings.sources or ():
        name = reference.rpartition(":")[2]
        if name in named:
            raise UsageError(
                f"two sources are called {name!r}. Give them aliases: "
                f"sources={{'a': {named[name]!r}, 'b': {reference!r}}}."
            )
        named[name] = reference
    return named


class SettingsArguments(TypedDict, total=False):
    """The fields of `Settings`, as keyword arguments."""

    seq_len: int
    global_batch_size: int
    seed: int
    split: str
    epoch_end: EpochEnd
    layout: Layout
    shift: bool
    document_mask: bool
    flatten: bool
    pad_id: int | None
    pad_multiple: int
    crop: int
    bucket_steps: int
    shuffle: Shuffle | None
    block_rows: int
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


def make_settings(
    base: Settings | Mapping[str, Any] | str | os.PathLike[str] | None,
    overrides: Mapping[str, Any],
) -> Settings:
    """Checked settings, from a value or a file with `overrides` on top."""
    if isinstance(base, str | os.PathLike):
        what, fields = str(base), read_mapping(base)
    elif isinstance(base, Settings | Mapping | None):
        what, fields = "settings", plain(base or {})
    else:
        raise UsageError(f"settings is {base!r}. Give a Settings value or a YAML file's path.")
    fields |= overrides
    for field in msgspec.inspect.type_info(Settings).fields:  # type: ignore[attr-defined]
        value = fields.get(field.name)
        for kind in getattr(field.type, "types", [field.type]):
            choices = getattr(kind, "values", None)
            if choices and value is not None and value not in choices:
                hint = suggest(str(value), choices)
                raise UsageError(f"{what}: {field.name} cannot be {value!r}. {hint}")
    settings = convert(fields, Settings, what)
    check_settings(settings)
    return settings


def check_settings(s: Settings) -> None:
    """Refuse settings that do not combine, with the reason."""
    if s.weights is not None:
        check_weights(s.weights)
    listed, documents = s.row_ids is not None, s.layout == "documents"
    mixes = (
        s.weights
        or s.temperature
        or scheduled_weights(s)
        or s.max_passes
        or s.on_exhausted != "repeat"
    )
    refusals = {
        "the seed must be below 2**64.": s.seed >= 2**64,
        "`sources` is empty. Name a source, or leave it out to read all.": (
            s.sources is not None and not s.sources
        ),
        f"a run can have at most {MAX_SOURCES:,} sources.": len(named_sources(s)) > MAX_SOURCES,
        f"a schedule must have fewer than {MAX_PHASES:,} entries.": len(s.schedule) >= MAX_PHASES,
        "`temperature` must be a finite number, at least 0.01; 1 is the sources' own sizes.": (
            s.temperature is not None and not 0.01 <= s.temperature < math.inf
        ),
        "`temperature` derives the weights, so give it or `weights`, not both.": (
            s.temperature and s.weights
        ),
        "a row of one token predicts nothing. Use a seq_len of 2 or more, or shift=True.": (
            s.width < 2 and s.layout != "packed"
        ),
        "`flatten` joins rows, so it needs document_mask=True to keep them apart.": (
            s.flatten and not s.document_mask
        ),
        "`crop` and `bucket_steps` need layout='documents': other layouts fill their rows.": (
            (s.crop or s.bucket_steps) and not documents
        ),
        f"bucket_steps times global_batch_size can be at most {MAX_BATCH_ROWS:,} rows.": (
            s.bucket_steps * max(batch_sizes(s)) > MAX_BATCH_ROWS
        ),
        "rows of layout='documents' vary in length, so schedule by `step`, not `tokens`.": (
            documents and any(change.tokens for change in s.schedule)
        ),
        f"`row_ids` must list between 1 and {MAX_LISTED_ROWS:,} rows.": (
            listed and not 0 < len(s.row_ids or ()) <= MAX_LISTED_ROWS
        ),
        "`row_ids` has an id that no row can have. Leave out the -1 of filler rows.": any(
            not 0 <= (row if isinstance(row, int) else row[1]) < 2**48 for row in s.row_ids or ()
        ),
        "`row_ids` is the whole order, so leave out shuffling, mixing, bucketing and max_rows.": (
            listed and (mixes or s.shuffle not in (None, "none") or s.max_rows or s.bucket_steps)
        ),
        "choose `follow` to wait for a build, or `allow_unfinished` to pin it, not both.": (
            s.follow and s.allow_unfinished
        ),
        "`follow` reads rows before the later ones exist. Use shuffle='window' or 'none'.": (
            s.follow and s.shuffle not in (None, "window", "none")
        ),
        "`temperature`, `max_rows` and `row_ids` need final sizes, so they cannot `follow`.": (
            s.follow and (s.temperature or s.max_rows or listed)
        ),
        "with `follow`, epochs end at unknown steps, so a schedule needs epoch_end='carry'.": (
            s.follow and s.schedule and s.epoch_end != "carry"
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise UsageError(reason)


def check_weights(weights: Mapping[str, float]) -> None:
    for source, weight in weights.items():
        check_weight(source, weight)
    if not any(weights.values()):
        raise UsageError("no source has a weight above zero. Give at least one.")
