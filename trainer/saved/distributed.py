"""Reads the plain values in a folder from torch.distributed.checkpoint, without torch."""

import io
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

from tokenreel.trainer.saved.skeleton import archive_skeleton, skeleton

METADATA = ".metadata"


def groups_with(metadata: Path, keys: Set[str]) -> Iterator[dict[str, Any]]:
    """Each saved dict that has these keys. The checkpoint knows them as `PREFIX.KEY`."""
    with metadata.open("rb") as file:
        storage = skeleton(file).pickled["storage_data"]
    places = {index.pickled["fqn"]: place.pickled for index, place in storage.items()}
    suffix = min(keys)
    for prefix in (name.removesuffix(suffix) for name in places if name.endswith(suffix)):
        if all(prefix + key in places for key in keys):
            yield {key: _value(metadata.parent, places[prefix + key]) for key in keys}


def _value(folder: Path, place: dict[str, Any]) -> Any:
    with (folder / Path(place["relative_path"]).name).open("rb") as file:
        file.seek(place["offset"])
        return archive_skeleton(io.BytesIO(file.read(place["length"])))
