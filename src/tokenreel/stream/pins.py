"""Pins a source's shards, and later finds those same shards or says what has changed."""

from typing import NamedTuple

from msgspec.structs import replace

from tokenreel.errors import MismatchError, NotFoundError
from tokenreel.store.array import TokenArray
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
    if len(manifest.builds) > 1:
        return manifest.builds[-2]
    reason = f"{manifest.status}: {manifest.error}" if manifest.error else manifest.status
    raise MismatchError(
        f"dataset {snapshot.root.name!r} is unfinished ({reason}). Train while it builds with "
        "follow=True, or pin the part that is there with allow_unfinished=True."
    )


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
        for build in snapshot.manifest.builds:
            if build.id == pin.build:
                return pin_source(snapshot, build, pin, settings)
        raise _changed(snapshot, pin, f"the build it followed, {pin.build[:12]}, was replaced")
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
