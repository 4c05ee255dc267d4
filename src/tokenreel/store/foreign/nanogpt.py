"""nanoGPT's train.bin and val.bin: bare tokens. Its meta.pkl is a pickle, and is never opened."""

from pathlib import Path

from tokenreel.store.foreign.base import TokenFile, token_file
from tokenreel.store.manifest import Dtype


def matches(path: Path) -> bool:
    return path.suffix == ".bin"


def read(path: Path, dtype: Dtype | None) -> TokenFile:
    return token_file(path, 0, None, dtype)
