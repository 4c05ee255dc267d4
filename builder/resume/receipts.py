"""Receipts say what each unit read, so a later build can check it and go on from there."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from tokenreel.builder.inputs.examples import Example, without_surrogates
from tokenreel.builder.inputs.formats import format_of, read_records
from tokenreel.builder.inputs.records import Blank, Broken, Input, Items, Record, bare, items_in
from tokenreel.builder.inputs.streams import NotData
from tokenreel.builder.schedule.units import Resume
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import InputError
from tokenreel.store.files import read_checked
from tokenreel.store.manifest import File
from tokenreel.values import Value


class Reading(Value, frozen=True):
    """Consecutive lines or records of one input."""

    input: str
    path: str
    size: int
    stamp: str
    items: int
    offset: int  # of the first, in the input's UTF-8 bytes; 0 where that is not known
    last: bool  # the input ends here
    sha256: str  # of the texts and ids


class Receipt(Value, frozen=True):
    readings: list[Reading]
    skipped: list[str]  # the places and faults of the source's first broken records


class Fingerprint:
    """Hashes what a file gave, not its bytes, so it is the same for every format."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.items = 0

    def add(self, records: Sequence[Record], keys: Sequence[bytes]) -> None:
        names = ((name or "").encode() for _, _, name, _ in records)
        self._hash.update(b"".join(map(b"%b%b\n".__mod__, zip(keys, names, strict=True))))
        self.items += sum(items_in(record[1]) for record in records)

    def hexdigest(self) -> str:
        return self._hash.hexdigest()


def hash_texts(records: list[Record], seed: int) -> tuple[list[bytes], list[int]]:
    """Each record's seeded hash, which keys fill-in-the-middle. Its first half chooses the split.

    Lone surrogates become U+FFFD, in place. The indexes of those records are returned too.
    """
    keys, mended = [], []
    for index, (number, text, name, fields) in enumerate(records):
        if isinstance(text, Example):
            halves = (xxhash.xxh3_64_digest(data, seed) for data in (text.content, text.whole))
            keys.append(b"".join(halves))
            mended += [index] if text.mended else []
            continue
        if isinstance(text, Blank):  # as the keys of that many, each with no id
            keys.append(b"blank" + b"\nblank" * (text.lines - 1))
            continue
        if not isinstance(text, str):
            keys.append(b"broken" if isinstance(text, Broken) else b"null")
            continue
        try:
            data = text.encode()
        except UnicodeEncodeError:
            text = without_surrogates(text)
            records[index], data = (number, text, name, fields), text.encode()
            mended.append(index)
        keys.append(xxhash.xxh3_128_digest(data, seed))
    return keys, mended


class Remaining(NamedTuple):
    """What a feed has left to read. The first input is read from `resume`."""

    inputs: list[Input]
    resume: Resume
    size: int  # of all the inputs that are listed, read or not


class KnownInputs:
    """Those that a feed lists now. A reading finds its own by name, or else by path."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        by_path = {input.path: input for input in inputs}
        self._inputs = by_path | {input.name: input for input in inputs}

    def of(self, reading: Reading) -> Input | None:
        return self._inputs.get(reading.input) or self._inputs.get(reading.path)


def read_receipt(root: Path, file: File) -> Receipt:
    return msgspec.json.decode(read_checked(root, file), type=Receipt)


def reads_as(
    records: Items, reading: Reading, seed: int, each: Callable[[list[Record]], object] = len
) -> bool:
    """Whether the next records are those of a reading. `each` sees them, some at a time."""
    fingerprint, without_ids = Fingerprint(), Fingerprint()
    covered = records.take(reading.items)
    while batch := list(itertools.islice(covered, 32)):
        keys, _ = hash_texts(batch, seed)
        fingerprint.add(batch, keys)
        without_ids.add([bare(number, content) for number, content, _, _ in batch], keys)
        each(batch)
    # Release 0.1 found no ids under a CSV header such as "ID".
    is_csv = format_of(reading.input) == "csv"
    return reading.sha256 in (fingerprint.hexdigest(), is_csv and without_ids.hexdigest())


def by_input(root: Path, receipts: Sequence[File]) -> Iterator[list[Reading]]:
    readings: list[Reading] = []
    for file in receipts:
        for reading in read_receipt(root, file).readings:
            readings.append(reading)
            if reading.last:
                yield readings
                readings = []
    if readings:
        yield readings


def reads_the_same(
    input: Input,
    readings: list[Reading],
    source: SourceRecipe,
    seed: int,
    each: Callable[[list[Record]], object] = len,
) -> bool:
    records = Items(read_records(input, source))
    try:
        if not all(reads_as(records, reading, seed, each) for reading in readings):
            return False
        return not readings[-1].last or all(type(record[1]) is Blank for record in records)
    except InputError as error:
        if input.remote and not isinstance(error, NotData):  # more likely the network than the file
            raise
        return False
