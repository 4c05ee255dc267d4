"""Copies a dataset between places: the missing files in parallel, and then the manifest."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from tokenreel.errors import AccessError, DataError, MismatchError, NotFoundError
from tokenreel.store.manifest import File, Manifest, Shard, Source
from tokenreel.store.records import check_name_of, encode_check, encode_record, record_name
from tokenreel.store.remote.bucket import Listed
from tokenreel.store.remote.places import (
    Place,
    checked_blocks,
    head_of,
    list_records,
    relative_place,
)
from tokenreel.store.shard import digests_of
from tokenreel.store.writer import is_own
from tokenreel.threads import on_threads

THREADS = 8
_INNER_PARENT = "parent"


class Copied(NamedTuple):
    """What a push or a pull did."""

    files: int = 0
    size: int = 0
    ahead: bool = False  # the target has all of the source and more, so it was left alone


def copy_dataset(
    source: Place,
    target: Place,
    force: bool = False,
    threads: int = THREADS,
    wanted: Callable[[File], bool] = lambda file: True,
    present: dict[str, int] | None = None,
) -> Copied:
    """Readers of `target` see its old state or the new one. Run it again to carry on.

    `present` remembers the sizes of the target's files from one call to the next, so that it is
    listed only by the first, and by the one that completes it.
    """
    if not (head := head_of(source)):
        raise NotFoundError(f"{source} is not a dataset: it has no manifest. Check the path.")
    manifest = _self_contained(head.manifest)
    records = list_records(target)
    try:
        there = head_of(target)
    except DataError:
        if not force:
            raise
        there = None
    old = there.manifest if there else None
    if old and old.parent and manifest.parent:  # each may have its parent in another place
        manifest = replace(manifest, parent=replace(manifest.parent, path=old.parent.path))
    if old and old != manifest and not force:
        grown = extends(manifest, old)
        if extends(old, manifest) and not (grown and _progress(manifest) >= _progress(old)):
            return Copied(ahead=True)
        if not grown:
            raise MismatchError(
                f"{target} holds another dataset than {source}. Use another place, or --force to "
                "replace it."
            )

    parent = Copied()
    if head.manifest.parent:
        path, parent = _copy_parent(source, target, head.manifest, force, threads)
        manifest = replace(manifest, parent=replace(head.manifest.parent, path=path))
    present = {} if present is None else present
    if not present or manifest.status == "complete":
        found = target.list()
        present.clear()
        present |= {path: listed.size for path, listed in found.items()}
    missing = {
        file.path: file
        for file in filter(wanted, head.manifest.files())
        if force or present.get(file.path) != file.size
    }

    def copy(file: File) -> None:
        target.write(file.path, lambda: checked_blocks(source, file), file.size)
        present[file.path] = file.size

    on_threads(copy, list(missing.values()), threads)
    _publish(target, records, old, manifest)
    if manifest.status == "complete":  # until then, a builder's workers may be adding files
        _delete_unlisted(target, manifest, present, threads)
    size = sum(file.size for file in missing.values())
    return Copied(parent.files + len(missing), parent.size + size)


def replace_manifest(place: Place, old: Manifest, new: Manifest) -> None:
    """`new` is complete, and lists only files that are there. Run it again to carry on."""
    _publish(place, list_records(place), old, new)
    _delete_unlisted(place, new, place.list(), THREADS)


def _publish(
    target: Place, records: Mapping[str, Listed], old: Manifest | None, manifest: Manifest
) -> None:
    record = encode_record(manifest)
    stale = sorted(records)
    # A copy that was killed just after it wrote this record has left it with no check.
    unchecked = stale and stale[-1].endswith(".json") and records[stale[-1]].size == len(record)
    if old != manifest or unchecked:
        number = int(stale[-1].removeprefix("manifest/")[:10]) + 1 if stale else 0
        if not target.create(record_name(number), record):
            raise MismatchError(f"something else wrote to {target} meanwhile. Run this again.")
        check = encode_check(record)
        target.write(check_name_of(record_name(number)), lambda: [check], len(check))
        for path in stale:  # oldest first, as readers expect
            target.delete(path)


def _delete_unlisted(
    target: Place, manifest: Manifest, present: Iterable[str], threads: int
) -> None:
    listed = {file.path for file in manifest.files()}
    on_threads(target.delete, [p for p in present if is_own(p) and p not in listed], threads)


def _copy_parent(
    source: Place, target: Place, view: Manifest, force: bool, threads: int
) -> tuple[str, Copied]:
    """Gives its path from `target`. Unless it is there already, it goes inside the view's copy."""
    assert view.parent
    path = view.parent.path
    if path != _INNER_PARENT and _is_parent(relative_place(target, path), view):
        return path, Copied()
    original, inner = relative_place(source, path), relative_place(target, _INNER_PARENT)
    if not (original and inner and _is_parent(original, view)):
        raise NotFoundError(
            f"{source} is a view, and its parent is not at {path} from it, or has changed. Put "
            "the original back, or select again."
        )
    return _INNER_PARENT, copy_dataset(original, inner, force, threads)


def _is_parent(place: Place | None, view: Manifest) -> bool:
    assert view.parent
    try:
        head = head_of(place) if place else None
    except (AccessError, DataError, MismatchError):
        return False
    if not head or head.manifest.tokenizer.sha256 != view.tokenizer.sha256:
        return False
    for pinned in view.parent.splits:
        shards = head.manifest.sources.get(pinned.source, Source()).splits.get(pinned.split, ())
        if digests_of(head.manifest, shards[: pinned.shards])[-1].hex() != pinned.digest:
            return False
    return True


def extends(later: Manifest, earlier: Manifest) -> bool:
    """Whether a dataset has all that another has, in the same order."""

    def content(manifest: Manifest) -> dict[tuple[str, str], list[bytes]]:
        return {
            (name, split): digests_of(manifest, shards)
            for name, source in manifest.sources.items()
            for split, shards in source.splits.items()
        }

    new, old = content(later), content(earlier)
    same_ids = not old or later.tokenizer.sha256 == earlier.tokenizer.sha256
    return same_ids and all(new.get(key, [])[: len(part)] == part for key, part in old.items())


def _progress(manifest: Manifest) -> tuple[int, int, bool]:
    return sum(1 for _ in manifest.files()), len(manifest.builds), manifest.status == "complete"


def _self_contained(manifest: Manifest) -> Manifest:
    """A copy holds the tokens that an imported dataset only points to."""

    def inside(shard: Shard) -> Shard:
        return replace(shard, files={k: replace(f, outside=None) for k, f in shard.files.items()})

    return manifest.with_shards(inside) if manifest.imported else manifest
