"""A dataset opened for reading directly, without a loader."""

import functools
import itertools
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenreel.arrays import Bools, Ints
from tokenreel.errors import NotFoundError, require
from tokenreel.store.array import TokenArray
from tokenreel.store.beats import current_info
from tokenreel.store.catalog import Catalog
from tokenreel.store.origins import Origin
from tokenreel.store.snapshot import Info
from tokenreel.store.token_bytes import token_bytes
from tokenreel.store.tokenizer import Tokenizer, load_tokenizer
from tokenreel.stream.bound import Binder
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.resolve import resolve
from tokenreel.stream.plan.rules import make_settings
from tokenreel.stream.read.collate import Collator
from tokenreel.stream.read.stream import ONE_STEP, read_steps
from tokenreel.stream.read.widen import widen
from tokenreel.stream.select.share import Share
from tokenreel.stream.settings import LayoutName
from tokenreel.values import plain


def open_dataset(path: str | os.PathLike[str]) -> "Dataset":
    """Open a dataset's folder or URL as it is now, finished or not.

    With few shards, this checks every file's size. All tokens are checked as they are read.
    """
    return Dataset(path)


class Dataset:
    """A dataset's folder, from `open_dataset`: its sizes, documents and rows, with no order."""

    path: Path  # for a URL, the folder that mirrors its manifest

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._catalog = Catalog()
        self._snapshot = self._catalog.open(os.fspath(path))
        self.path = self._snapshot.root
        self._name = os.fspath(path if self._snapshot.elsewhere else self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._name,)

    @property
    def info(self) -> Info:
        return current_info(self._snapshot)

    def tokenizer_json(self) -> str:
        """The tokenizer's definition, for `tokenizers.Tokenizer.from_str`."""
        return self._snapshot.tokenizer_json().decode()

    def token_bytes(self) -> Ints:
        """The bytes of text that each id stands for, of shape (vocab_size,). Special ids have 0."""
        return token_bytes(self.tokenizer_json(), self._snapshot.info.vocab_size)

    def documents(
        self, source: str = "default", split: str = "train", *, allow_unfinished: bool = False
    ) -> Iterator[NDArray[Any]]:
        """Each document's tokens, with its BOS and EOS, as a read-only array.

        Like a run, it leaves out what an unfinished append has added, unless `allow_unfinished`.
        """
        array = self._array(source, split, allow_unfinished)

        def each() -> Iterator[NDArray[Any]]:
            for shard in range(len(array.shards)):
                for tokens, edges in array.documents_in_turn(shard):
                    tokens.flags.writeable = False
                    for start, stop in itertools.pairwise(edges.tolist()):
                        yield tokens[start:stop]

        return each()

    def origins(
        self, source: str = "default", split: str = "train", *, allow_unfinished: bool = False
    ) -> Iterator[Origin]:
        """Each document's (input, line, id), in the order of `documents`."""
        array = self._array(source, split, allow_unfinished)
        shards = itertools.pairwise(array.document_starts.tolist())
        return (origin for edges in shards for origin in array.origins(np.arange(*edges)))

    def _array(self, source: str, split: str, allow_unfinished: bool) -> TokenArray:
        snapshot = self._snapshot
        table = snapshot.split(source, split)
        if allow_unfinished or not snapshot.header.finished_build:
            return TokenArray.of(table)
        return TokenArray.of(table, snapshot.finished_shards(source, split))

    def document(self, source: str, split: str, number: int) -> NDArray[Any]:
        """One document's tokens, by the number that `explain`, `query` and `search` give."""
        array = TokenArray.of(self._snapshot.split(source, split))
        return array.read(*_span_of(array, source, split, number))

    def loss_mask(self, source: str, split: str, number: int) -> Bools:
        """Whether each of a document's tokens is trained on. Without a stored mask, all are."""
        array = TokenArray.of(self._snapshot.split(source, split))
        return array.trained(*_span_of(array, source, split, number))

    def decode(self, tokens: ArrayLike) -> str:
        """The text of some ids, with special tokens shown by name."""
        ids = np.array(plain(tokens), ndmin=1)
        vocab_size = self._snapshot.info.vocab_size
        known = ids.dtype.kind in "iu" and ((ids >= 0) & (ids < vocab_size)).all()
        require(
            ids.ndim == 1 and (known or not ids.size),
            f"decode takes one row of ids, from 0 to {vocab_size - 1}. Leave out the "
            "-100 of labels.",
        )
        return self._tokenizer.decode(ids.tolist())

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._snapshot.tokenizer_json())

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
        cut_conversations: bool = False,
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
            "cut_conversations": cut_conversations,
        }
        by_id = {"global_batch_size": 1, "shuffle": "none", "weights": {source: 1}}
        settings = make_settings(by_id | {"pad_multiple": seq_len}, fields)
        return Rows(self._name, resolve(self._catalog, self._name, settings))


def _span_of(array: TokenArray, source: str, split: str, number: int) -> tuple[Ints, Ints]:
    if not 0 <= operator.index(number) < array.documents:
        raise NotFoundError(
            f"there is no document {number} in the {split} split of {source!r}: it has "
            f"{array.documents:,}, numbered from 0."
        )
    starts, stops = array.document_spans(np.array([number], np.int64))
    return starts, stops - starts


class Rows:
    """A source's rows by id. `rows[i]` maps each model input to an array of shape (seq_len,).

    It pickles as its plan, so it works in DataLoader workers. For a bucket they must be spawned.
    """

    def __init__(self, path: str, plan: Plan) -> None:
        self._path = path
        self._bound = Binder(Catalog()).bind(path, plan)
        self._bound.check_conversations()

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._path, self._bound.plan)

    def __len__(self) -> int:
        return self._bound.plan.pins[0].rows

    def __getitem__(self, index: int) -> dict[str, NDArray[np.int64]]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no row {index}: the ids are 0 to {len(self) - 1}.")
        row = operator.index(index) % len(self)
        settings = self._bound.settings
        [block] = read_steps(self._bound, 0, range(row, row + 1), Share(), lambda: ONE_STEP)
        inputs = widen(Collator(block, np.array([0, 1]), settings).narrow(0), settings)
        return {key: array[0] for key, array in inputs.items()}
