"""A worker's task: turn one unit's records into shards. Running it twice gives the same bytes."""

import contextlib
import functools
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from tokenreel.builder.encode.encoded import Document, Encoded, Tokens
from tokenreel.builder.encode.specials import Specials
from tokenreel.builder.encode.text import TextEncoder
from tokenreel.builder.fields import FirstSeen, write_shard_fields
from tokenreel.builder.inputs.examples import Example
from tokenreel.builder.inputs.records import Blank, Broken, Content, Record, size_of
from tokenreel.builder.resume.receipts import Fingerprint, hash_texts
from tokenreel.builder.schedule.units import Piece
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import InputError, Outage, TokenreelError
from tokenreel.memo import Memo
from tokenreel.store.files import read_checked
from tokenreel.store.manifest import SPLITS, Masking, Shard, Split, TokenizerInfo
from tokenreel.store.remote.bucket import Bucket
from tokenreel.store.remote.places import Folder, checked_blocks
from tokenreel.store.shard import DTYPES, ShardWriter, dtype_for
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
    masking: Masking | None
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
    outcome = _Unit(task).run()
    if task.bucket:
        bucket = Bucket(task.bucket, reached=True)
        for file in (file for shard in outcome.shards.values() for file in shard.files.values()):
            blocks = functools.partial(checked_blocks, Folder(task.folder), file)
            bucket.write(f"{shard_folder(task.name)}/{file.path}", blocks, file.size)
    return outcome


class Encoder(Protocol):
    """Makes documents from the content of a source's records."""

    before: tuple[Tokens, ...]  # put around each one as it is written, which saves a copy
    after: tuple[Tokens, ...]

    def encode(self, contents: Sequence[Any], keys: Sequence[bytes], /) -> list[Encoded]: ...


_SPECIALS: Memo[Specials] = Memo(0)  # the latest


def _encoder(task: Task) -> Encoder:
    info = task.tokenizer

    def load() -> Specials:
        assert info.file
        if not task.bucket:
            return Specials(read_checked(task.root, info.file), info)
        blocks = checked_blocks(Bucket(task.bucket, reached=True), info.file)
        return Specials(b"".join(blocks), info)

    specials = _SPECIALS.get(info.sha256, load, lambda _: 1)
    if not task.source.has_examples:
        return TextEncoder(task.source, specials, info)
    from tokenreel.builder.encode.structured import ExampleEncoder  # Jinja is slow to import

    template = task.masking.chat_template if task.masking else None
    return ExampleEncoder(task.source, specials, info, template)


class _Unit:
    """Works a batch at a time, column by column: per-record Python rivals the tokenizer's cost."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._encoder = _encoder(task)
        self._dtype = dtype_for(task.tokenizer.vocab_size)
        self._wrapping = len(self._encoder.before) + len(self._encoder.after)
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
                    size += 64 + size_of(text)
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
        encoded = self._encoded(records, keys, splits, names[owners[0]]) if records else {}
        documents: dict[Split, list[tuple[Document, str, int, str | None]]] = {
            s: [] for s in SPLITS
        }
        fates: list[str] = []
        remarks: list[str] = []
        for index, (number, content, name, values) in enumerate(records):
            if room["train"] <= 0:
                break
            split = splits[index]
            made = encoded[index] if room[split] > 0 and index in encoded else _unused(content)
            if isinstance(made, list):
                fates.append("written")
                for document in made:
                    documents[split].append((document, names[owners[index]], number, name))
                    if self._fields:
                        row = values or [None] * len(self._fields)
                        self._values[split].append((row, names[owners[index]], number))
                    room[split] -= len(document.tokens) + wrapping
                    remarks += document.remarks
            elif isinstance(made, Broken):
                fault = Fault(owners[index], number, made)
                if made.fatal or not self._task.skip_broken:
                    return fault
                self._skipped.append(fault)
                fates.append("broken")
            else:
                fates.append(made)

        counts = Counter(fates + remarks)
        self._counts.update(counts, records=len(fates) - counts.pop("blank", 0))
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

    def _encoded(
        self, records: list[Record], keys: list[bytes], splits: list[Split], input_name: str
    ) -> dict[int, Encoded]:
        """By index, what becomes of each record that has content, if its split has room."""
        contents = {
            index: content
            for index, (_, content, _, _) in enumerate(records)
            if _has_content(content)
            if self._room[splits[index]] > 0
        }
        try:
            encoded = self._encoder.encode(list(contents.values()), [keys[i] for i in contents])
            return dict(zip(contents, encoded, strict=True))
        except (TokenreelError, MemoryError):
            raise
        except Exception as error:  # the library raises bare Exception
            raise InputError(
                f"the tokenizer failed on a text in or after {input_name}: {error}"
            ) from None

    def _write(self, split: Split, documents: Sequence[Document], *origins: Sequence[Any]) -> None:
        task = self._task
        if split not in self._writers:
            stem = unit_stem(split, task.number)
            self._writers[split] = ShardWriter(task.folder, stem, self._dtype, bool(task.masking))
        before, after = self._encoder.before, self._encoder.after
        parts = [part for document in documents for part in (*before, document.tokens, *after)]
        self._writers[split].add(
            np.concatenate(parts, dtype=DTYPES[self._dtype], casting="unsafe"),
            [len(document.tokens) + self._wrapping for document in documents],
            *origins,
        )
        if masks := [document.trained for document in documents if document.trained is not None]:
            trained = np.concatenate(masks)
            self._writers[split].add_mask(trained)
            self._counts["trained_tokens"] += int(np.count_nonzero(trained))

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


def _has_content(content: Content) -> bool:
    if isinstance(content, str):
        return bool(content) and not content.isspace()
    return isinstance(content, Example)


def _unused(content: Content) -> Broken | str:
    """The fault or the count of a record that is not encoded."""
    if isinstance(content, Broken):
        return content
    if content is None or content is Blank.LINE:
        return "null" if content is None else "blank"
    return "past_cap" if _has_content(content) else "empty"
