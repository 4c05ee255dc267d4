"""datatrove's .ds files, each with an optional .ds.index and .ds.metadata."""

from pathlib import Path

import numpy as np

from tokenreel.store.foreign.base import (
    BY_WIDTH,
    TokenFile,
    dtype_from_count,
    inconsistent,
    token_file,
)
from tokenreel.store.manifest import Dtype


def matches(path: Path) -> bool:
    return path.suffix == ".ds"


def read(path: Path, dtype: Dtype | None) -> TokenFile:
    index, metadata = Path(f"{path}.index"), Path(f"{path}.metadata")
    told, tokens = _described(metadata) if metadata.exists() else (None, None)
    if not index.exists():
        return token_file(path, 0, told, dtype, tokens)
    ends = np.fromfile(index, "<i8")
    if index.stat().st_size % 8 or (np.diff(ends, prepend=0) < 0).any():
        raise inconsistent(index, "it is not a list of rising document ends")
    last = int(ends[-1]) if len(ends) else 0
    if tokens not in (None, last):
        raise inconsistent(index, f"it ends at token {last:,}, and {metadata.name} says {tokens:,}")
    told = told or dtype or dtype_from_count(path, 0, last)
    return token_file(path, 0, told, dtype, last)._replace(ends=ends)


def _described(metadata: Path) -> tuple[Dtype | None, int]:
    try:
        first, count, *_ = metadata.read_text(errors="replace").splitlines()
        _, bar, width = first.rpartition("|")
        return BY_WIDTH[int(width)] if bar else None, int(count)
    except (ValueError, KeyError):
        raise inconsistent(metadata, "it lacks the size or the number of tokens") from None
