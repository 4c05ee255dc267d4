"""Makes checked settings from what a user gave, and refuses those that do not combine."""

import math
import os
from collections.abc import Mapping
from typing import Any

from tokenreel.errors import UsageError, require
from tokenreel.parsing import read_mapping
from tokenreel.store.snapshot import check_split
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.plan import following, lengths, listed
from tokenreel.stream.plan.sources import named_sources
from tokenreel.stream.settings import (
    MAX_BATCH_ROWS,
    MAX_PHASES,
    MAX_SOURCES,
    Settings,
    batch_sizes,
    check_weights,
)
from tokenreel.values import check_text, convert, plain

Given = Settings | Mapping[str, Any] | str | os.PathLike[str] | None


def settings_fields(given: Given) -> dict[str, Any]:
    if isinstance(given, str | os.PathLike):
        return read_mapping(given)
    if not isinstance(given, Settings | Mapping | None):
        raise UsageError(f"settings is {given!r}. Give a Settings value or a YAML file's path.")
    return dict(plain(given or {}))


def make_settings(base: Given, overrides: Mapping[str, Any]) -> Settings:
    """Checked settings, from a value or a file with `overrides` on top."""
    what = str(base) if isinstance(base, str | os.PathLike) else "settings"
    fields = settings_fields(base) | dict(overrides)
    settings = convert(fields, Settings, what)
    check_text(settings, what)
    check_settings(settings)
    return settings


def check_settings(settings: Settings) -> None:
    """Refuse settings that do not combine, with the reason."""
    require(settings.seed < 2**64, "the seed must be below 2**64.")
    check_split(settings.split)
    _check_mixing(settings)
    LAYOUTS[settings.layout].check(settings)
    require(
        settings.document_mask or not settings.flatten,
        "`flatten` joins rows, so it needs document_mask=True to keep them apart.",
    )
    require(
        settings.bucket_steps * max(batch_sizes(settings)) <= MAX_BATCH_ROWS,
        f"bucket_steps times global_batch_size can be at most {MAX_BATCH_ROWS:,} rows.",
    )
    require(
        settings.mix_blocks == 1 or settings.shuffle == "block",
        "`mix_blocks` mixes permuted blocks, so it needs shuffle='block'.",
    )
    lengths.check_settings(settings)
    listed.check_settings(settings)
    following.check_settings(settings)


def _check_mixing(settings: Settings) -> None:
    if settings.weights is not None:
        check_weights(settings.weights)
    require(
        settings.sources is None or settings.sources,
        "`sources` is empty. Name a source, or leave it out to read all.",
    )
    require(
        len(named_sources(settings)) <= MAX_SOURCES,
        f"a run can have at most {MAX_SOURCES:,} sources.",
    )
    require(
        len(settings.schedule) < MAX_PHASES,
        f"a schedule must have fewer than {MAX_PHASES:,} entries.",
    )
    if settings.temperature is not None:
        require(
            0.01 <= settings.temperature < math.inf,
            "`temperature` must be a finite number, at least 0.01; 1 is the sources' own sizes.",
        )
        require(
            not settings.weights,
            "`temperature` derives the weights, so give it or `weights`, not both.",
        )
