"""Writes a shard's three files, and reads back where its documents came from."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenreel.errors import DataError
from tokenreel.store.files import REPAIR, NewFile, read_checked
from tokenreel.store.manifest import Dtype, Shard

DTYPES: dict[Dtype, np.dtype[Any]] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
END = np.dtype("<i8")
KINDS = ("tokens", "ends", "origins")


class Origin(NamedTuple):
    input: str
    line: int  # or row, counted from 1
    id: str | None


class _Run(msgspec.Struct, omit_defaults=True):
    """One line of an origins file: consecutive documents from one input."""

    input: str
    lines: Sequence[int]
    ids: Sequence[str | None] | None = None


def dtype_for(vocab_size: int) -> Dtype:
    return "uint16" if vocab_size <= 2**16 else "uint32"


class ShardWriter:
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
        stop = 0
        for name, group in itertools.groupby(inputs):
            first, stop = stop, stop + len(list(group))
            run = _Run(name, lines[first:stop], ids[first:stop] if any(ids[first:stop]) else None)
            self._files["origins"].write(msgspec.json.encode(run) + b"\n")
        self._documents += len(lengths)
        self._tokens += len(tokens)

    def finish(self) -> Shard:
        files = {kind: file.finish() for kind, file in self._files.items()}
        return Shard(self._documents, self._tokens, files)


def read_origins(root: Path, shard: Shard) -> list[Origin]:
    file = shard.files["origins"]
    try:
        return [
            Origin(run.input, line + shard.line_offset, name)
            for run in msgspec.json.Decoder(_Run).decode_lines(read_checked(root, file))
            for line, name in zip(run.lines, run.ids or [None] * len(run.lines), strict=True)
        ]
    except (msgspec.DecodeError, ValueError) as error:
        raise DataError(f"{root / file.path} is damaged: {error}. {REPAIR}") from None
