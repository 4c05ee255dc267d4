"""A worker's task: turn one unit's records into shards. Running it twice gives the same bytes."""

import contextlib
import functools
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tokenreel.builder.fields import FirstSeen, write_shard_fields
from tokenreel.builder.fim import Framer, Tokens
from tokenreel.builder.inputs.records import Blank, Broken, Record
from tokenreel.builder.receipts import Fingerprint, hash_texts
from tokenreel.builder.recipe import SourceRecipe
from tokenreel.builder.units import Piece
from tokenreel.errors import InputError, Outage, TokenreelError
from tokenreel.store.files import read_checked
from tokenreel.store.manifest import SPLITS, File, Shard, Split, TokenizerInfo
from tokenreel.store.remote.bucket import Bucket
from tokenreel.store.remote.places import Folder, checked_blocks
from tokenreel.store.shard import DTYPES, ShardWriter, dtype_for
from tokenreel.store.tokenizer import Tokenizer, load_tokenizer
from tokenreel.store.writer import shard_folder, unit_stem

log = logging.getLogger("tokenreel")

_BATCH_SIZE = 2**20  # in characters
_ATTEMPTS = 3


class Task(NamedTuple):
    root: Path
    bucket: str | None  # where the shards go, if not under `root`
    folder: Path
    name: str  # of the source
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
    first_values: Sequence[FirstSeen] = ()


def encode_unit(task: Task) -> Outcome:
    """A unit that has outlasted a store's retries is run again, so as not to end a long build."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(Outage):
            outcome = _encode_and_upload(task)
            if not isinstance(getattr(outcome.failure, "__cause__", None), Outage):
                return outcome
        log.warning(
            "unit %d of %r could not use its store, and is run again", task.number, task.name
        )
    return _encode_and_upload(task)


def _encode_and_upload(task: Task) -> Outcome:
    outcome = _Encoder(task).run()
    if task.bucket:
        bucket = Bucket(task.bucket, reached=True)
        for file in (file for shard in outcome.shards.values() for file in shard.files.values()):
            blocks = functools.partial(checked_blocks, Folder(task.folder), file)
            bucket.write(f"{shard_folder(task.name)}/{file.path}", blocks, file.size)
    return outcome


@functools.lru_cache(maxsize=1)
def _tokenizer(dataset: Path | str, file: File) -> Tokenizer:
    if isinstance(dataset, Path):
        return load_tokenizer(read_checked(dataset, file))
    return load_tokenizer(b"".join(checked_blocks(Bucket(dataset, reached=True), file)))


class _Encoder:
    """Works a batch at a time, column by column: per-record Python rivals the tokenizer's cost."""

    def __init__(self, task: Task) -> None:
        self._task, info = task, task.tokenizer
        assert info.file
        self._tokenizer = _tokenizer(task.bucket or task.root, info.file)
        self._dtype = dtype_for(info.vocab_size)
        self._bos, self._eos = (
            () if token is None else (np.array([token]),) for token in (info.bos_id, info.eos_id)
        )
        self._wrapping = len(self._bos) + len(self._eos)
        fim = task.source.fim
        self._framer = fim and Framer(fim, self._tokenizer, info.special_ids, self._wrapping)
        self._room = {split: task.limits.get(split, math.inf) for split in SPLITS}
        self._writers: dict[Split, ShardWriter] = {}
        self._fields = task.source.named_fields
        self._values: dict[Split, list[tuple[Sequence[Any], str, int]]] = {s: [] for s in SPLITS}
        self._counts: Counter[str] = Counter()
        self._fingerprints: list[Fingerprint] = []  # one for each piece begun
        self._skipped: list[Fault] = []
        self._unreadable: TokenreelError | None = None

    def run(self) -> Outcome:
        for owners, records in self._batches():
            keys, mended = hash_texts(records, self._task.seed)
            taken = self._take(owners, records, keys)
            if isinstance(taken, Fault):
                return Outcome({}, {}, [], False, [], taken)
            self._counts["surrogates"] += sum(index < taken for index in mended)
            first = 0
            for owner, run in itertools.groupby(owners[:taken]):
                stop = first + len(list(run))
                self._begin(owner + 1)[owner].add(records[first:stop], keys[first:stop])
                first = stop
            if taken < len(records):
                return self._outcome(complete=owners[taken] >= len(self._fingerprints))
        if not self._unreadable:
            self._begin(len(self._task.pieces))
        elif self._room["train"] > 0:
            return Outcome({}, {}, [], False, [], self._unreadable)
        return self._outcome(complete=not self._unreadable)

    def _batches(self) -> Iterator[tuple[list[int], list[Record]]]:
        """Records, with the piece of each. An error waits its turn: the budget may come first."""
        owners: list[int] = []
        records: list[Record] = []
        size = 0
        try:
            for owner, piece in enumerate(self._task.pieces):
                for record in piece.part.records(piece.input, self._task.source):
                    owners.append(owner)
                    records.append(record)
                    text = record[1]
                    size += 64 + len(text) if isinstance(text, str) else 64
                    if size >= _BATCH_SIZE or type(text) is Broken:
                        yield owners, records
                        owners, records, size = [], [], 0
        except TokenreelError as error:
            self._unreadable = error
        yield owners, records

    def _take(self, owners: list[int], records: list[Record], keys: list[bytes]) -> int | Fault:
        """Write or count each record until the budget is met. Gives how many, or a fatal fault."""
        splits, room, wrapping = self._splits(keys), self._room, self._wrapping
        names = [piece.input.name for piece in self._task.pieces[: max(owners, default=0) + 1]]
        framed = self._frames(records, keys, splits, names[owners[0]]) if records else {}
        documents: dict[Split, list[tuple[Tokens, str, int, str | None]]] = {s: [] for s in SPLITS}
        fates, transformed = [], 0
        for index, (number, text, name, values) in enumerate(records):
            if room["train"] <= 0:
                break
            split = splits[index]
            if room[split] > 0 and (frames := framed.get(index)):
                fates.append("written")
                for tokens, rearranged in frames:
                    documents[split].append((tokens, names[owners[index]], number, name))
                    if self._fields:
                        row = values or [None] * len(self._fields)
                        self._values[split].append((row, names[owners[index]], number))
                    room[split] -= len(tokens) + wrapping
                    transformed += rearranged
            elif isinstance(text, Broken):
                fault = Fault(owners[index], number, text)
                if text.fatal or not self._task.skip_broken:
                    return fault
                self._skipped.append(fault)
                fates.append("broken")
            else:
                fates.append(_why_skipped(text, past_cap=room[split] <= 0))

        counts = Counter(fates)
        blank, written = counts.pop("blank", 0), sum(map(len, documents.values()))
        self._counts.update(counts, records=len(fates) - blank, fim=transformed)
        self._counts["extra_chunks"] += written - counts["written"]
        for split, chosen in documents.items():
            if chosen:
                self._write(split, *zip(*chosen, strict=True))
        return len(fates)

    def _splits(self, keys: list[bytes]) -> list[Split]:
        task = self._task
        if task.feed != "train" or not (task.test or task.validation):
            return [task.feed] * len(keys)
        test, held_out = task.test * 2**64, (task.test + task.validation) * 2**64
        draws = (int.from_bytes(key[:8]) for key in keys)
        return ["train" if x >= held_out else "test" if x < test else "validation" for x in draws]

    def _frames(
        self, records: list[Record], keys: list[bytes], splits: list[Split], input_name: str
    ) -> dict[int, list[tuple[Tokens, bool]]]:
        """By index, the documents that each record would become: one, unless it is chunked."""
        texts = {
            index: text
            for index, (_, text, _, _) in enumerate(records)
            if isinstance(text, str) and text and not text.isspace()
            if self._room[splits[index]] > 0
        }
        try:
            if self._framer:
                return {i: self._framer.frames(text, keys[i]) for i, text in texts.items()}
            encoded = zip(texts, self._tokenizer.encode(list(texts.values())), strict=True)
            return {index: [(tokens, False)] for index, tokens in encoded if len(tokens)}
        except (TokenreelError, MemoryError):
            raise
        except Exception as error:  # the library raises bare Exception
            raise InputError(
                f"the tokenizer failed on a text in or after {input_name}: {error}"
            ) from None

    def _write(self, split: Split, documents: Sequence[Tokens], *origins: Sequence[Any]) -> None:
        if split not in self._writers:
            stem = unit_stem(split, self._task.number)
            self._writers[split] = ShardWriter(self._task.folder, stem, self._dtype)
        parts = [part for tokens in documents for part in (*self._bos, tokens, *self._eos)]
        self._writers[split].add(
            np.concatenate(parts, dtype=DTYPES[self._dtype], casting="unsafe"),
            [len(tokens) + self._wrapping for tokens in documents],
            *origins,
        )

    def _begin(self, pieces: int) -> list[Fingerprint]:
        self._fingerprints += [Fingerprint() for _ in range(len(self._fingerprints), pieces)]
        return self._fingerprints

    def _outcome(self, complete: bool) -> Outcome:
        shards = {split: writer.finish() for split, writer in self._writers.items()}
        firsts = []
        for split, shard in shards.items() if self._fields else ():
            stem = unit_stem(split, self._task.number)
            columns = zip(*self._values[split], strict=True)
            made = write_shard_fields(self._task.folder, stem, self._fields, *columns)
            shards[split] = replace(shard, files=shard.files | {"fields": made.file})
            self._counts.update(made.counts)
            firsts += made.firsts
        readings = [(read.items, read.hexdigest()) for read in self._fingerprints]
        counts = dict(+self._counts)
        return Outcome(shards, counts, readings, complete, self._skipped, None, sorted(firsts))


def _why_skipped(text: str | Blank | None, past_cap: bool) -> str:
    if not isinstance(text, str):
        return "null" if text is None else "blank"
    if not text or text.isspace():
        return "empty"
    return "past_cap" if past_cap else "no_tokens"
