"""Reads the plain values in a pickle or a torch checkpoint. None of its code is run."""

import pickle
import zipfile
from pathlib import Path
from typing import IO, Any


def skeleton(file: IO[bytes]) -> Any:
    """What a pickle holds, with a stand-in for every object that is not a plain value."""
    return _Unpickler(file).load()


def archive_skeleton(source: Path | IO[bytes]) -> Any:
    """The same, for what `torch.save` wrote."""
    with zipfile.ZipFile(source) as archive:
        [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            return skeleton(file)


class _Anything(dict[Any, Any]):
    """Stands in for every class and function. `pickled` is the state that its object had."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __call__(self, *arguments: object) -> "_Anything":
        return _Anything()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: object) -> None:
        self.pickled = state

    def append(self, item: object) -> None:
        pass

    extend = add = append


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Anything

    def persistent_load(self, key: object) -> None:
        """Tensors' data is in other members of the archive, which are never read."""
