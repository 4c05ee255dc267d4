"""Pins a source's shards, and later finds those same shards or says what has changed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tokenreel.errors import MismatchError, NotFoundError, UsageError, require
from tokenreel.store.array import TokenArray, concatenate
from tokenreel.store.manifest import Build
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.layouts.base import Layout
from tokenreel.stream.plan.following import followed_build
from tokenreel.stream.plan.plan import Pin
from tokenreel.stream.settings import Settings, whole_seq_len


class Pinned(NamedTuple):
    """A source of a run: the shards that are pinned, and their rows."""

    pin: Pin
    array: TokenArray
    layout: Layout


def pinned_build(snapshot: Snapshot, settings: Settings) -> Build:
    """The build that a new run reads: the latest, or the one before while it is being added to."""
    manifest = snapshot.header
    if settings.follow or settings.allow_unfinished:
        return manifest.builds[-1]
    if build := manifest.finished_build:
        return build
    reason = f"{manifest.status}: {manifest.error}" if manifest.error else manifest.status
    raise MismatchError(
        f"dataset {snapshot.root.name!r} is unfinished ({reason}). Finish its build, train "
        "while it builds with follow=True, or pin the part that is there with "
        "allow_unfinished=True."
    )


def first_pin(snapshot: Snapshot, pin: Pin, settings: Settings) -> Pin:
    """The pin of a source that joins a run now."""
    build = pinned_build(snapshot, settings)
    table = snapshot.split(pin.source, settings.split)
    if pin.source not in build.sources:
        raise MismatchError(
            f"source {pin.source!r} is still being added to {snapshot.root.name!r}. Wait for it "
            "with follow=True, or pin the part that is there with allow_unfinished=True."
        )
    pin = replace(pin, masked=pin.source in snapshot.header.masked)
    if settings.follow:
        return replace(pin, digest=table.digest(0), build=build.id)
    return _as_built(snapshot, build, pin, settings).pin


def check_pinned(snapshot: Snapshot, pin: Pin, split: str) -> None:
    """Refuse a dataset that does not have what a pin names."""
    try:
        table = snapshot.split(pin.source, split)
    except NotFoundError:
        raise _changed(snapshot, pin, "it is gone") from None
    if not pin.digest or table.digest(pin.shards) != pin.digest:
        shards = len(table)
        tokens = table.token_starts[-1]
        now = f"{tokens:,} tokens in {shards} shards, digest {table.digest(shards)[:12]}"
        raise _changed(snapshot, pin, f"it is now {now}")
    if pin.growing:
        followed_build(snapshot, pin)
    if pin.source in snapshot.header.masked and not pin.masked:  # release 0.1 drops the flag
        raise MismatchError(
            f"source {pin.source!r} has loss masks, which the client's release of tokenreel would "
            "ignore, so upgrade the client."
        )


def find_pinned(snapshot: Snapshot, pin: Pin, settings: Settings) -> Pinned:
    """The shards of an earlier pin. A growing one is brought up to date."""
    check_pinned(snapshot, pin, settings.split)
    if pin.growing:
        return _as_built(snapshot, followed_build(snapshot, pin), pin, settings)
    array = TokenArray.of(snapshot.split(pin.source, settings.split), pin.shards)
    layout = LAYOUTS[settings.layout](array, settings)
    if layout.rows != pin.rows:
        raise _changed(snapshot, pin, f"it makes {layout.rows:,} rows now, not {pin.rows:,}")
    return Pinned(pin, array, layout)


def check_boundaries(snapshot: Snapshot, settings: Settings) -> None:
    """Refuse settings that need to know where documents end, if the dataset does not say."""
    if LAYOUTS[settings.layout].needs_boundaries:
        require_boundaries(snapshot, f"layout={settings.layout!r}")
    if settings.document_mask:
        require_boundaries(snapshot, "document_mask")


def require_boundaries(snapshot: Snapshot, purpose: str) -> None:
    require(
        snapshot.header.boundaries,
        f"{purpose} needs the boundaries of documents, and {snapshot.root.name!r} was imported "
        "from files that have none. Import them again with --force, naming their separator "
        "with --eos or --bos.",
    )


def index_together(
    snapshots: Mapping[str, Snapshot], pins: Sequence[Pin], settings: Settings
) -> None:
    """Derive many sources' indexes in one go, so that they share the cores."""
    if array := array_to_index(snapshots, pins, settings):
        LAYOUTS[settings.layout](array, settings)


def array_to_index(
    snapshots: Mapping[str, Snapshot], pins: Sequence[Pin], settings: Settings
) -> TokenArray | None:
    """All that some sources hold, if the layout has indexes."""
    for dataset in dict.fromkeys(pin.dataset for pin in pins):
        check_boundaries(snapshots[dataset], settings)
    known = [pin for pin in pins if pin.source in snapshots[pin.dataset].header.sources]
    if not (known and LAYOUTS[settings.layout].needs_boundaries):
        return None
    tables = (snapshots[pin.dataset].split(pin.source, settings.split) for pin in known)
    return concatenate(list(map(TokenArray.of, tables)))


def too_small(pin: Pin, settings: Settings) -> UsageError | NotFoundError:
    """The error for a source that has no rows."""
    if not pin.tokens and settings.split != "train":
        return NotFoundError(
            f"source {pin.name!r} has no {settings.split} documents. Build the dataset with "
            f"--{settings.split} FRACTION, or a larger one."
        )
    length = "max_seq_len" if settings.max_seq_len else "seq_len"
    return UsageError(
        f"source {pin.name!r} has {pin.tokens:,} {settings.split} tokens, too few for one row of "
        f"{whole_seq_len(settings) + settings.shift}. Use a shorter {length}, or leave it out with "
        "`sources` or `weights`."
    )


def _as_built(snapshot: Snapshot, build: Build, pin: Pin, settings: Settings) -> Pinned:
    """Fill in `pin` with as much of its source as `build` has made."""
    table = snapshot.split(pin.source, settings.split)
    array = TokenArray.of(table)
    ends = build.ends.get(pin.source)
    if ends is not None:
        extents = {str(split): extent.shards for split, extent in ends.items()}
        array = TokenArray.of(table, extents.get(settings.split, 0))
    layout = LAYOUTS[settings.layout](array, settings)
    filled = replace(
        pin,
        shards=len(array.shards),
        digest=table.digest(len(array.shards)),
        tokens=array.tokens,
        rows=layout.rows,
        build=build.id if pin.growing and ends is None else "",
    )
    return Pinned(filled, array, layout)


def _changed(snapshot: Snapshot, pin: Pin, now: str) -> MismatchError:
    return MismatchError(
        f"the data of source {pin.source!r} in dataset {snapshot.root.name!r} is not what this run "
        "read: either that is another dataset, or it has changed. The run read "
        f"{pin.tokens:,} tokens in {pin.shards} shards, digest {pin.digest[:12]}, and {now}. Name "
        "the run's own dataset, as it was, or start a new run."
    )
