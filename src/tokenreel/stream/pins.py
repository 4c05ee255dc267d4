"""Pins a source's shards, and later finds those same shards or says what has changed."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tokenreel.errors import MismatchError, NotFoundError, UsageError
from tokenreel.store.array import TokenArray, concatenate
from tokenreel.store.manifest import Build
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.layouts import LAYOUTS
from tokenreel.stream.layouts.base import Layout
from tokenreel.stream.plan import Pin
from tokenreel.stream.settings import Settings


class Pinned(NamedTuple):
    pin: Pin
    array: TokenArray
    layout: Layout


def pinned_build(snapshot: Snapshot, settings: Settings) -> Build:
    """The build that a new run reads: the latest, or the one before while it is being added to."""
    manifest = snapshot.manifest
    if manifest.status == "complete" or settings.follow or settings.allow_unfinished:
        return manifest.builds[-1]
    for build in reversed(manifest.builds[:-1]):
        if build.finished:
            return build
    reason = f"{manifest.status}: {manifest.error}" if manifest.error else manifest.status
    raise MismatchError(
        f"dataset {snapshot.root.name!r} is unfinished ({reason}). Train while it builds with "
        "follow=True, or pin the part that is there with allow_unfinished=True."
    )


def check_boundaries(snapshot: Snapshot, settings: Settings, wanted: str = "") -> None:
    if settings.layout != "packed" or settings.document_mask:
        wanted = "document_mask" if settings.layout == "packed" else f"layout={settings.layout!r}"
    if wanted and not snapshot.manifest.boundaries:
        raise UsageError(
            f"{wanted} needs the boundaries of documents, and {snapshot.root.name!r} was imported "
            "from files that have none. Import them again with --force, naming their separator "
            "with --eos or --bos."
        )


def index_together(
    snapshots: Mapping[str, Snapshot], pins: Sequence[Pin], settings: Settings
) -> None:
    """Derive many sources' indexes in one go, so that they share the cores."""
    for snapshot in snapshots.values():
        if any(snapshots[pin.dataset] is snapshot for pin in pins):
            check_boundaries(snapshot, settings)
    if settings.layout != "packed" and len(pins) > 1:
        known = (pin for pin in pins if pin.source in snapshots[pin.dataset].manifest.sources)
        arrays = [snapshots[pin.dataset].split(pin.source, settings.split).array for pin in known]
        if arrays:
            LAYOUTS[settings.layout](concatenate(arrays), settings)


def pin_source(snapshot: Snapshot, build: Build, pin: Pin, settings: Settings) -> Pinned:
    """Fill in `pin` with as much of its source as `build` has made."""
    array, digests = snapshot.split(pin.source, settings.split)
    ends = build.ends.get(pin.source)
    if ends is not None:
        extents = {str(split): extent.shards for split, extent in ends.items()}
        array = array.head(extents.get(settings.split, 0))
    layout, shards = LAYOUTS[settings.layout](array, settings), len(array.shards)
    pin = replace(pin, shards=shards, digest=digests[shards], tokens=array.tokens, rows=layout.rows)
    following = settings.follow and ends is None
    return Pinned(replace(pin, build=build.id if following else ""), array, layout)


def find_pinned(snapshot: Snapshot, pin: Pin, settings: Settings) -> Pinned:
    """The shards of an earlier pin. If it follows a build, the result is as far as that has got."""
    try:
        array, digests = snapshot.split(pin.source, settings.split)
    except NotFoundError:
        raise _changed(snapshot, pin, "it is gone") from None
    if digests[pin.shards : pin.shards + 1] != [pin.digest]:
        now = f"{array.tokens:,} tokens in {len(array.shards)} shards, digest {digests[-1][:12]}"
        raise _changed(snapshot, pin, f"it is now {now}")
    if pin.build:
        builds = list(itertools.dropwhile(lambda b: b.id != pin.build, snapshot.manifest.builds))
        if not builds:
            raise MismatchError(
                f"the build of {snapshot.root.name!r} that this run follows, {pin.build[:12]}, was "
                "replaced by one of another recipe, or of inputs with other names, sizes or times. "
                "Use the original dataset or a copy of it, or start a new run."
            )
        # A build that was amended before it finished the source hands it on to the next.
        build = next((build for build in builds if pin.source in build.ends), builds[-1])
        return pin_source(snapshot, build, pin, settings)
    array = array.head(pin.shards)
    layout = LAYOUTS[settings.layout](array, settings)
    if layout.rows != pin.rows:
        raise _changed(snapshot, pin, f"it makes {layout.rows:,} rows now, not {pin.rows:,}")
    return Pinned(pin, array, layout)


def _changed(snapshot: Snapshot, pin: Pin, now: str) -> MismatchError:
    return MismatchError(
        f"the data of source {pin.source!r} in dataset {snapshot.root.name!r} has changed, so the "
        f"cursor would point at other tokens: it was {pin.tokens:,} tokens in {pin.shards} shards, "
        f"digest {pin.digest[:12]}, and {now}. Use the original dataset, or start a new run."
    )
