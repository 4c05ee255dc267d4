"""`tokenreel rollback`: abandons an unfinished append, and returns to the last finished build."""

import contextlib
import os
import time
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from tokenreel.errors import MismatchError, NotFoundError
from tokenreel.store.beats import latest_beat, lease_seconds
from tokenreel.store.fields import counted, without_fields
from tokenreel.store.manifest import Count, Extent, File, Manifest, Shard, Source, Split
from tokenreel.store.records import Head
from tokenreel.store.remote.places import Folder, Place, head_of, open_place
from tokenreel.store.remote.transfer import replace_manifest
from tokenreel.store.writer import Superseded, Writer
from tokenreel.values import Value


class _SavedSource(Value, frozen=True):
    receipts: dict[Split, Count]  # how many
    counts: dict[str, Count]


class _Saved(Value, frozen=True):
    """What a build changes and a manifest would not otherwise remember."""

    sources: dict[str, _SavedSource]
    special_ids: dict[str, Count]


def saved_state(finished: Manifest) -> str:
    sources = {
        name: _SavedSource({feed: len(files) for feed, files in one.receipts.items()}, one.counts)
        for name, one in finished.sources.items()
    }
    saved = _Saved(sources, finished.tokenizer.special_ids)
    return msgspec.json.encode(saved, order="sorted").decode()


def finished_receipts(manifest: Manifest, name: str) -> list[tuple[File, ...]]:
    """Each of a source's feeds' receipts, without those of an unfinished append."""
    receipts = manifest.sources.get(name, Source()).receipts
    if manifest.status == "complete" or not (saved := _saved(manifest)):
        return list(receipts.values())
    counts = saved.sources[name].receipts if name in saved.sources else {}
    return [receipts[feed][:count] for feed, count in counts.items()]


def _saved(manifest: Manifest) -> _Saved | None:
    """What the build after the last finished one saved."""
    assert manifest.finished_build
    note = manifest.builds[manifest.builds.index(manifest.finished_build) + 1].note("before")
    return msgspec.json.decode(note, type=_Saved) if note else None


def rollback(dataset: str, store: str | None) -> Iterator[str]:
    """Yields what it has done. The store goes first, so that a second try still knows of it."""
    place = open_place(dataset)
    if not (head := head_of(place)):
        raise NotFoundError(f"{place} is not a dataset: it has no manifest. Check the path.")
    manifest = head.manifest
    finished = _finished(place, manifest)
    if store and not head_of(open_place(store)):
        raise NotFoundError(f"the store {store} holds no dataset. Check --store.")
    latest = manifest.builds[-1]
    if not store and (noted := latest.note("store")):
        if isinstance(place, Folder) and latest.note("folder") == os.path.realpath(place.path):
            store = noted
        elif str(open_place(noted)) != str(place):
            yield f"The original's store, {noted}, is left alone. To include it, give --store."
    if store and (stored := head_of(copy := open_place(store))):
        if finished.builds[-1].id != getattr(stored.manifest.finished_build, "id", None):
            raise MismatchError(
                f"the last finished build of the store {copy} is not that of {place}. Bring the "
                "two into step with `tokenreel pull` or `tokenreel push`, and then roll back."
            )
        yield from _return_to(copy, stored, _finished(copy, stored.manifest))
    yield from _return_to(place, head, finished)
    if _documents(finished) < _documents(manifest):
        yield (
            "warning: a run that read the unfinished part, with follow or allow_unfinished, will "
            "not resume."
        )


def _return_to(place: Place, head: Head, finished: Manifest) -> Iterator[str]:
    """If it is there already, this only clears up after a rollback that was killed."""
    if isinstance(place, Folder):
        try:
            with contextlib.closing(Writer(place.path, head.number)) as writer:
                writer.claim(finished, None)
        except Superseded:
            raise MismatchError(f"{place} changed meanwhile. Run this again.") from None
    else:
        replace_manifest(place, head.manifest, finished)
    if finished == head.manifest:
        yield f"{place} has no unfinished append."
        return
    documents = _documents(head.manifest) - _documents(finished)
    yield f"{place} is back at its last finished build. Documents removed: {documents:,}."
    for name, source in finished.sources.items():
        if counted(head.manifest.sources[name].counts) and not counted(source.counts):
            yield f"Source {name} has no fields now. `tokenreel build --fields` adds them."


def _documents(manifest: Manifest) -> int:
    return sum(shard.documents for shard in manifest.shards())


def _finished(place: Place, manifest: Manifest) -> Manifest:
    """The manifest as its last finished build left it."""
    beat = latest_beat(place) if manifest.status == "building" else None
    if beat and beat.alive:
        raise MismatchError(
            f"a builder is writing {place}, or was {max(time.time() - beat.time, 0):.0f} s ago. "
            f"Stop it. If it has died, it counts as gone after {lease_seconds():g} s of silence."
        )
    if not (build := manifest.finished_build):
        raise MismatchError(
            f"{place} has no finished build to return to. Finish its build, or delete it."
        )
    if manifest.status == "complete":
        return manifest
    kept = manifest.builds.index(build) + 1
    if not (saved := _saved(manifest)):
        raise MismatchError(
            f"release 0.1 began the append to {place}, and did not save the counts and receipts "
            "from before it. Finish the append, or build the dataset anew."
        )
    sources = {
        name: _source_as_it_was(manifest.sources[name], one, build.ends[name])
        for name, one in saved.sources.items()
    }
    builds = tuple(one.without_passing_notes() for one in manifest.builds)
    tokenizer = replace(manifest.tokenizer, special_ids=saved.special_ids)
    return replace(
        manifest,
        status="complete",
        error="",
        tokenizer=tokenizer,
        builds=builds[:kept],
        sources=sources,
    ).with_masks({name: one for name, one in manifest.masked.items() if name in sources})


def _source_as_it_was(source: Source, saved: _SavedSource, ends: dict[Split, Extent]) -> Source:
    """If other fields were given to it since, its old files of fields are gone."""
    same_fields = counted(source.counts).keys() == counted(saved.counts).keys()

    def kept(shard: Shard) -> Shard:
        files = {kind: f for kind, f in shard.files.items() if same_fields or kind != "fields"}
        return replace(shard, files=files)

    return Source(
        {
            split: tuple(map(kept, source.splits[split][: end.shards]))
            for split, end in ends.items()
        },
        {feed: source.receipts[feed][:count] for feed, count in saved.receipts.items()},
        saved.counts if same_fields else without_fields(saved.counts),
    )
