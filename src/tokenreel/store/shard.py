"""Writes a shard's three files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from tokenreel.store.files import NewFile
from tokenreel.store.manifest import Dtype, Shard
from tokenreel.store.origins import encode_origins

DTYPES: dict[Dtype, np.dtype[Any]] = {
    name: np.dtype(name).newbyteorder("<") for name in get_args(Dtype)
}
END = np.dtype("<i8")
KINDS = ("tokens", "ends", "origins")


def dtype_for(vocab_size: int) -> Dtype:
    return "uint16" if vocab_size <= 2**16 else "uint32"


class ShardWriter:
    """One shard, while its documents are being added."""

    def __init__(self, folder: Path, stem: str, dtype: Dtype) -> None:
        self._dtype = DTYPES[dtype]
        self._files = {kind: NewFile(folder, stem, kind) for kind in KINDS}
        self._documents = self._tokens = 0

    def add(
        self,
        tokens: NDArray[Any],
        lengths: Sequence[int],
        inputs: Sequence[str],
        lines: Sequence[int],
        ids: Sequence[str | None],
    ) -> None:
        """Append documents, given end to end in `tokens`. The rest have an item for each."""
        self._files["tokens"].write(tokens.astype(self._dtype, copy=False).data)
        self._files["ends"].write((self._tokens + np.cumsum(lengths)).astype(END).data)
        self._files["origins"].write(encode_origins(self._documents, inputs, lines, ids))
        self._documents += len(lengths)
        self._tokens += len(tokens)

    def finish(self) -> Shard:
        files = {kind: file.finish() for kind, file in self._files.items()}
        return Shard(self._documents, self._tokens, files)
