"""The datasets in a folder or under a URL."""

import os
from pathlib import Path

from tokenreel.errors import NotFoundError
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.remote.bucket import Bucket
from tokenreel.store.remote.places import list_records, open_place


def datasets_under(root: str) -> dict[str, str]:
    """Each one's path or URL, by its name. If `root` is itself a dataset, it is the only one."""
    root = root.rstrip("/") if "://" in root else os.path.abspath(os.path.expanduser(root))
    if _is_dataset(root):
        return {root.rpartition("/")[2]: root}
    if "://" in root:
        names = sorted(Bucket(root).children()[1])
    elif os.path.isdir(root):
        names = sorted(path.name for path in Path(root).iterdir() if not path.name.startswith("."))
    else:
        raise NotFoundError(f"there is no folder {root}. Name the one that holds the datasets.")
    places = {name: f"{root}/{name}" for name in names}
    found = in_flight(_is_dataset, list(places.values()))
    return {name: places[name] for name, is_one in zip(names, found, strict=True) if is_one}


def _is_dataset(where: str) -> bool:
    try:
        return bool(list_records(open_place(where)))
    except PermissionError:  # someone else's folder
        return False
