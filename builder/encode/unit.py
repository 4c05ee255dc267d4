"""A worker's task: turn one unit's records into shards. Running it twice gives the same bytes."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from tokenreel.builder.encode.encoded import Encoded, Tokens
from tokenreel.builder.encode.output import Output, Written
from tokenreel.builder.encode.specials import Specials
from tokenreel.builder.encode.task import Fault, Outcome, Task
from tokenreel.builder.encode.text import TextEncoder
from tokenreel.builder.inputs.examples import Example
from tokenreel.builder.inputs.records import Blank, Broken, Content, Doubtful, Record, size_of
from tokenreel.builder.resume.receipts import hash_texts
from tokenreel.errors import InputError, Outage, TokenreelError
from tokenreel.memo import Memo
from tokenreel.store.files import read_checked
from tokenreel.store.manifest import SPLITS, Split
from tokenreel.store.remote.bucket import Bucket
from tokenreel.store.remote.places import Folder, checked_blocks
from tokenreel.store.writer import shard_folder

log = logging.getLogger("tokenreel")

_BATCH_SIZE = 2**20  # in characters
_RECORD_COST = 64  # likewise
_ATTEMPTS = 3


def encode_unit(task: Task) -> list[Outcome]:
    """A unit that has outlasted a store's retries is run again, so as not to end a long build."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(Outage):
            outcomes = _encode_and_upload(task)
            if not isinstance(getattr(outcomes[-1].failure, "__cause__", None), Outage):
                return outcomes
        log.warning(
            "unit %d of %r could not use its store, and is run again", task.number, task.name
        )
    return _encode_and_upload(task)


def _encode_and_upload(task: Task) -> list[Outcome]:
    outcomes = []
    for index, outcome in enumerate(_Unit(task).run()):
        outcomes.append(outcome)
        files = [file for shard in outcome.shards.values() for file in shard.files.values()]
        for file in files if task.bucket else ():
            folder = task.folder_of(index)
            blocks = functools.partial(checked_blocks, Folder(folder), file)
            path = f"{shard_folder(task.name)}/{file.path}"
            Bucket(str(task.bucket), reached=True).write(path, blocks, file.size)
            (folder / file.path).unlink()
    return outcomes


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


class _Batch(NamedTuple):
    owners: list[int]  # the piece of each record
    records: list[Record]
    ends_shards: bool = False  # the next record starts new ones


class _Unit:
    """Works a batch at a time, column by column: per-record Python rivals the tokenizer's cost."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._encoder = _encoder(task)
        self._room = {split: task.limits.get(split, math.inf) for split in SPLITS}
        self._unreadable: TokenreelError | None = None

    def run(self) -> Iterator[Outcome]:
        output = Output(self._task, 0, self._encoder.before, self._encoder.after)
        for owners, records, ends_shards in self._batches():
            keys, mended = hash_texts(records, self._task.seed)
            taken = self._take(owners, records, keys, output)
            if isinstance(taken, Fault):
                yield Outcome.failed(taken)
                return
            output.counts["surrogates"] += sum(index < taken for index in mended)
            output.note_read(owners[:taken], records, keys)
            if taken < len(records):
                yield output.finish(complete=owners[taken] >= output.pieces_begun)
                return
            if ends_shards:
                yield output.finish(complete=False)
                if self._room["train"] <= 0:
                    return
                output = output.following()
        if not self._unreadable:
            output.begin(len(self._task.pieces))
        elif self._room["train"] > 0:
            yield Outcome.failed(self._unreadable)
            return
        yield output.finish(complete=not self._unreadable)

    def _batches(self) -> Iterator[_Batch]:
        """An error waits its turn: the budget may come first."""
        task = self._task
        shard_size = task.pieces[0].shard_size or math.inf
        owners: list[int] = []
        records: list[Record] = []
        batched = 0
        room = shard_size
        try:
            for owner, piece in enumerate(task.pieces):
                for record in piece.part.records(piece.input, task.source):
                    if room <= 0:
                        yield _Batch(owners, records, ends_shards=True)
                        owners, records, batched, room = [], [], 0, shard_size
                    owners.append(owner)
                    records.append(record)
                    content = record[1]
                    if type(content) is Blank:
                        batched += content.lines
                    else:
                        size = _RECORD_COST + size_of(content)
                        batched += size
                        room -= size
                    may_stop = type(content) is Broken and (content.fatal or not task.skip_broken)
                    if batched >= _BATCH_SIZE or may_stop:
                        yield _Batch(owners, records)
                        owners, records, batched = [], [], 0
        except TokenreelError as error:
            self._unreadable = error
        yield _Batch(owners, records)

    def _take(
        self, owners: list[int], records: list[Record], keys: list[bytes], output: Output
    ) -> int | Fault:
        """Write or count each record until the budget is met. Gives how many, or a fatal fault."""
        splits, room, wrapping = self._splits(keys), self._room, output.wrapping
        names = [piece.input.name for piece in self._task.pieces[: max(owners, default=0) + 1]]
        encoded = self._encoded(records, keys, splits, names[owners[0]]) if records else {}
        documents: dict[Split, list[Written]] = {split: [] for split in SPLITS}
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
                    documents[split].append((document, names[owners[index]], number, name, values))
                    room[split] -= len(document.tokens) + wrapping
                    remarks += document.remarks
                if type(content) is Doubtful:
                    output.note_doubt(Fault(owners[index], number, Broken(content.doubt)))
            elif isinstance(made, Broken):
                fault = Fault(owners[index], number, made)
                if made.fatal or not self._task.skip_broken:
                    return fault
                output.note_skipped(fault)
                fates.append("broken")
            else:
                fates.append(made)

        output.counts.update(fates + remarks, records=len(fates) - fates.count("blank"))
        del output.counts["blank"]
        for split, chosen in documents.items():
            if chosen:
                output.write(split, chosen)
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


def _has_content(content: Content) -> bool:
    if isinstance(content, str):
        return bool(content) and not content.isspace()
    return isinstance(content, Example)


def _unused(content: Content) -> Broken | str:
    """The fault or the count of a record that is not encoded."""
    if isinstance(content, Broken):
        return content
    if content is None or type(content) is Blank:
        return "null" if content is None else "blank"
    return "past_cap" if _has_content(content) else "empty"
