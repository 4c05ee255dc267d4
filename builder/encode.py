"""A worker's task: turn one unit's records into shards. Running it twice gives the same bytes."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenreel.builder.fim import Framer, Tokens
from tokenreel.builder.inputs.records import Blank, Broken, Record
from tokenreel.builder.receipts import Fingerprint, text_key, utf8
from tokenreel.builder.recipe import SourceRecipe
from tokenreel.builder.units import Piece
from tokenreel.errors import InputError, TokenreelError
from tokenreel.store.files import read_checked
from tokenreel.store.manifest import File, Shard, Split, TokenizerInfo
from tokenreel.store.shard import DTYPES, Origin, ShardWriter, dtype_for
from tokenreel.store.tokenizer import Tokenizer, load_tokenizer
from tokenreel.store.writer import unit_stem

_BATCH_BYTES = 2**19  # its ids, as int64, still fit in the processor's cache


class Task(NamedTuple):
    root: Path
    folder: Path
    number: int
    pieces: list[Piece]
    source: SourceRecipe
    feed: Split
    tokenizer: TokenizerInfo
    seed: int
    validation: float
    test: float
    skip_broken: bool
    limits: Mapping[Split, int]  # a split takes documents while it has fewer tokens than this


class Fault(NamedTuple):
    piece: int
    number: int
    broken: Broken


class Outcome(NamedTuple):
    shards: dict[Split, Shard]
    counts: dict[str, int]
    readings: list[tuple[int, str]]  # for each piece begun: the items read, and their hash
    complete: bool  # False if the training budget was met inside the last of those pieces
    skipped: list[Fault]
    failure: Fault | TokenreelError | None


class _Item(NamedTuple):
    piece: int
    record: Record
    key: bytes
    mended: bool


def encode_unit(task: Task) -> Outcome:
    return _Encoder(task).run()


@functools.lru_cache(maxsize=1)
def _tokenizer(root: Path, file: File) -> Tokenizer:
    return load_tokenizer(read_checked(root, file))


class _Encoder:
    def __init__(self, task: Task) -> None:
        self._task, info = task, task.tokenizer
        self._tokenizer = _tokenizer(task.root, info.file)
        self._dtype = dtype_for(info.vocab_size)
        self._bos, self._eos = (
            [] if token is None else [np.array([token])] for token in (info.bos_id, info.eos_id)
        )
        self._wrapping = len(self._bos) + len(self._eos)
        fim = task.source.fim
        self._framer = fim and Framer(fim, self._tokenizer, info.special_ids, self._wrapping)
        self._writers: dict[Split, ShardWriter] = {}
        self._pending: dict[Split, list[tuple[Tokens, Origin]]] = {}
        self._tokens: Counter[Split] = Counter()
        self._counts: Counter[str] = Counter()
        self._fingerprints = [Fingerprint() for _ in task.pieces]
        self._skipped: list[Fault] = []
        self._unreadable: TokenreelError | None = None

    def run(self) -> Outcome:
        begun = len(self._task.pieces)
        for batch in self._batches():
            for item, frames in zip(batch, self._encoded(batch), strict=True):
                if self._full("train"):
                    begun = item.piece + bool(self._fingerprints[item.piece].items)
                    return self._outcome(begun, complete=begun == item.piece)
                if fault := self._take(item, frames):
                    return Outcome({}, {}, [], False, [], fault)
            self._flush()
        if self._unreadable:
            if not self._full("train"):
                return Outcome({}, {}, [], False, [], self._unreadable)
            begun = max(i for i, read in enumerate(self._fingerprints) if read.items) + 1
        return self._outcome(begun, complete=not self._unreadable)

    def _batches(self) -> Iterator[list[_Item]]:
        """An error in reading waits its turn, since the budget may be met before it."""
        batch: list[_Item] = []
        size, source = 0, self._task.source
        try:
            for index, piece in enumerate(self._task.pieces):
                for record in piece.part.records(piece.input, source):
                    number, text, name = record
                    key, mended = b"", False
                    if isinstance(text, str):
                        clean, data = utf8(text)
                        key, mended = text_key(data, self._task.seed), clean is not text
                        record, size = (number, clean, name), size + len(data)
                    batch.append(_Item(index, record, key, mended))
                    size += 64
                    if size >= _BATCH_BYTES or isinstance(text, Broken):
                        yield batch
                        batch, size = [], 0
        except TokenreelError as error:
            self._unreadable = error
        yield batch

    def _encoded(self, batch: list[_Item]) -> list[list[tuple[Tokens, bool]]]:
        """Each item's frames: usually one, and none for an item that will not be written."""
        texts = {
            index: text
            for index, (_, (_, text, _), key, _) in enumerate(batch)
            if isinstance(text, str) and text and not text.isspace()
            if not self._full(self._split(key))
        }
        frames: list[list[tuple[Tokens, bool]]] = [[] for _ in batch]
        try:
            if self._framer:
                for index, text in texts.items():
                    frames[index] = self._framer.frames(text, batch[index].key)
            else:
                encoded = self._tokenizer.encode(list(texts.values()))
                for index, tokens in zip(texts, encoded, strict=True):
                    frames[index] = [(tokens, False)]
        except (TokenreelError, MemoryError):
            raise
        except Exception as error:  # the library raises bare Exception
            name = self._task.pieces[batch[0].piece].input.name
            raise InputError(
                f"the tokenizer failed on a text in or after {name}: {error}"
            ) from None
        return frames

    def _take(self, item: _Item, frames: list[tuple[Tokens, bool]]) -> Fault | None:
        """Write or count one item. A fault that stops the build is returned."""
        number, text, name = item.record
        self._fingerprints[item.piece].add(item.record, item.key)
        if text is Blank.LINE:
            return None
        frames = [frame for frame in frames if len(frame[0])]
        if isinstance(text, Broken):
            fault = Fault(item.piece, number, text)
            if text.fatal or not self._task.skip_broken:
                return fault
            self._skipped.append(fault)
            fate = "broken"
        elif not text or text.isspace():
            fate = "null" if text is None else "empty"
        elif self._full(split := self._split(item.key)):
            fate = "past_cap"
        elif not frames:
            fate = "no_tokens"
        else:
            fate, origin = "written", Origin(self._task.pieces[item.piece].input.name, number, name)
            pending = self._pending.setdefault(split, [])
            for tokens, transformed in frames:
                pending.append((tokens, origin))
                self._tokens[split] += len(tokens) + self._wrapping
                self._counts["fim"] += transformed
            self._counts["extra_chunks"] += len(frames) - 1
            self._counts["surrogates"] += item.mended
        self._counts["records"] += 1
        self._counts[fate] += 1
        return None

    def _split(self, key: bytes) -> Split:
        task = self._task
        if task.feed != "train" or not (task.test or task.validation):
            return task.feed
        draw = int.from_bytes(key[:8]) / 2**64
        if draw < task.test:
            return "test"
        return "validation" if draw < task.test + task.validation else "train"

    def _full(self, split: Split) -> bool:
        return self._tokens[split] >= self._task.limits.get(split, math.inf)

    def _flush(self) -> None:
        for split, documents in self._pending.items():
            if split not in self._writers:
                stem = unit_stem(split, self._task.number)
                self._writers[split] = ShardWriter(self._task.folder, stem, self._dtype)
            parts = [part for tokens, _ in documents for part in (*self._bos, tokens, *self._eos)]
            self._writers[split].add(
                np.concatenate(parts, dtype=DTYPES[self._dtype], casting="unsafe"),
                [len(tokens) + self._wrapping for tokens, _ in documents],
                [origin for _, origin in documents],
            )
        self._pending = {}

    def _outcome(self, begun: int, complete: bool) -> Outcome:
        self._flush()
        shards = {split: writer.finish() for split, writer in self._writers.items()}
        readings = [(read.items, read.hexdigest()) for read in self._fingerprints[:begun]]
        return Outcome(shards, dict(+self._counts), readings, complete, self._skipped, None)
