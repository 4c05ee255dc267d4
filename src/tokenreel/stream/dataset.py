"""A dataset opened for reading directly, without a loader."""

import itertools
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenreel.store.catalog import Catalog
from tokenreel.store.origins import Origin, read_origins
from tokenreel.store.snapshot import Info
from tokenreel.stream.chunks import read
from tokenreel.stream.collate import collate
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.resolve import resolve
from tokenreel.stream.plan.rules import make_settings
from tokenreel.stream.readahead import Temperature
from tokenreel.stream.selection import Selector, Share
from tokenreel.stream.settings import LayoutName


def open_dataset(path: str | os.PathLike[str]) -> "Dataset":
    """Open a dataset folder as it is now, finished or not. This checks every file's size."""
    return Dataset(path)


class Dataset:
    """From `open_dataset`."""

    path: Path

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._catalog = Catalog()
        self._snapshot = self._catalog.open(os.fspath(path))
        self.path = self._snapshot.root

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.path,)

    @property
    def info(self) -> Info:
        return self._snapshot.info

    def tokenizer_json(self) -> str:
        """The tokenizer's definition, for `tokenizers.Tokenizer.from_str`."""
        return self._snapshot.tokenizer_json().decode()

    def documents(self, source: str = "default", split: str = "train") -> Iterator[NDArray[Any]]:
        """Each document's tokens, with its BOS and EOS, as a read-only array."""
        array = self._snapshot.split(source, split).array

        def each() -> Iterator[NDArray[Any]]:
            for shard in array.shards:
                tokens = shard.tokens.view(array.dtype)
                for start, stop in itertools.pairwise(itertools.chain([0], shard.read_ends())):
                    yield tokens[start:stop]

        return each()

    def origins(self, source: str = "default", split: str = "train") -> Iterator[Origin]:
        """Each document's (input, line, id), in the order of `documents`."""
        shards = self._snapshot.split(source, split).array.shards
        return (origin for s in shards for origin in read_origins(s.origins, s.line_offset))

    def rows(
        self,
        source: str = "default",
        split: str = "train",
        *,
        seq_len: int,
        layout: LayoutName = "packed",
        shift: bool = False,
        document_mask: bool = False,
        pad_id: int | None = None,
        allow_unfinished: bool = False,
    ) -> "Rows":
        """A source's rows by id, as a map-style dataset. Every row is padded to `seq_len`."""
        fields = {
            "sources": [source],
            "split": split,
            "seq_len": seq_len,
            "layout": layout,
            "shift": shift,
            "document_mask": document_mask,
            "pad_id": pad_id,
            "allow_unfinished": allow_unfinished,
        }
        by_id = {"global_batch_size": 1, "shuffle": "none", "weights": {source: 1}}
        settings = make_settings(by_id | {"pad_multiple": seq_len}, fields)
        return Rows(str(self.path), resolve(self._catalog, str(self.path), settings))


class Rows:
    """`rows[i]` maps each model input to a one-dimensional array. It pickles as its plan."""

    def __init__(self, path: str, plan: Plan) -> None:
        self._path = path
        self._selector = Selector(Catalog(), path, plan)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._path, self._selector.plan)

    def __len__(self) -> int:
        return self._selector.plan.pins[0].rows

    def __getitem__(self, index: int) -> dict[str, NDArray[np.int64]]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no row {index}: the ids are 0 to {len(self) - 1}.")
        row = operator.index(index) % len(self)
        selector, step = self._selector, range(row, row + 1)
        [chunk] = read(selector, selector.select(0, step, Share()), 0, step, 1, Temperature())
        settings = selector.plan.settings
        inputs, _ = collate(chunk.tokens, chunk.lengths, chunk.breaks, chunk.blanks, settings)
        return {key: array[0] for key, array in inputs.items()}
