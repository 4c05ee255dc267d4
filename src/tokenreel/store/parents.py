"""Finds a view's parent, and checks that it is the one that the view was selected from."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tokenreel.errors import MismatchError, NotFoundError
from tokenreel.store.manifest import Manifest, Parent
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.table import Prefix, Tables
from tokenreel.store.watch import Watched

T = TypeVar("T")


def open_parent(
    view: Path, parent: Parent, policy: FilePolicy, read: Callable[[Path, FilePolicy], T]
) -> T:
    """`read` is given the parent's folder, and the policy for its files."""
    if policy.elsewhere:
        home = policy.elsewhere.relative(parent.path)
        place = home.url
    else:
        place = str(parent_folder(view, parent))
        policy.check_inside(place, imported=True)
    try:
        if policy.elsewhere:
            return home.read(lambda: read(home.root, FilePolicy(elsewhere=home)))
        return read(Path(place), policy)
    except NotFoundError:
        raise NotFoundError(
            f"{view.name!r} is a view, and its parent is not at {place}. Put the parent back, or "
            f"move the two together, so that it is at {parent.path} from the view."
        ) from None


def parent_folder(view: Path, parent: Parent) -> Path:
    with Watched(view):
        return Path(os.path.realpath(view / parent.path))


def pinned_prefixes(
    root: Path, view: Manifest, parent: Manifest, tables: Tables
) -> tuple[Prefix, ...]:
    """The parent's shards that a view's picks count through. It may have grown since."""
    pin = view.parent
    assert pin

    def changed(what: str) -> MismatchError:
        return MismatchError(
            f"the parent of the view {root.name!r}, at {pin.path} from it, has changed: {what} is "
            "not what the view was selected from. Put the original back, or select again."
        )

    if parent.parent or parent.tokenizer.sha256 != view.tokenizer.sha256:
        raise changed("it" if parent.parent else "its tokenizer")
    prefixes = []
    for pinned in pin.splits:
        table = tables.get((pinned.source, pinned.split))
        if table is None or not pinned.digest or table.digest(pinned.shards) != pinned.digest:
            raise changed(f"the {pinned.split} split of {pinned.source!r}")
        prefixes.append(Prefix(table, pinned.shards))
    return tuple(prefixes)
