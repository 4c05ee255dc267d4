"""Receipts say what each unit read, so a later build can check it and go on from there."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import xxhash

from tokenreel.builder.inputs.examples import Example, without_surrogates
from tokenreel.builder.inputs.formats import read_records
from tokenreel.builder.inputs.records import Blank, Broken, Input, Record
from tokenreel.builder.schedule.units import Resume
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import InputError
from tokenreel.store.files import read_checked
from tokenreel.store.manifest import File
from tokenreel.values import Value

Reread = Literal["none", "touched", "all"]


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
    skipped: list[str]  # each broken record's place and fault


class Fingerprint:
    """Hashes what a file gave, not its bytes, so it is the same for every format."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.items = 0

    def add(self, records: Sequence[Record], keys: Sequence[bytes]) -> None:
        names = ((name or "").encode() for _, _, name, _ in records)
        self._hash.update(b"".join(map(b"%b%b\n".__mod__, zip(keys, names, strict=True))))
        self.items += len(records)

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
        if not isinstance(text, str):
            keys.append(b"broken" if isinstance(text, Broken) else b"blank" if text else b"null")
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
    differences: list[str]


def remaining(
    root: Path,
    receipts: Sequence[File],
    inputs: Sequence[Input],
    source: SourceRecipe,
    seed: int,
    reread: Reread = "touched",
) -> Remaining:
    """Check what was read against the inputs now. `reread` says which to read again for that."""
    known = known_inputs(inputs)
    unread = {input.name: input for input in inputs}
    started, resume, differences = [], Resume(), []
    for readings in _by_input(root, receipts):
        latest = readings[-1]
        input = known.get(latest.input) or known.get(latest.path)
        if not input or not unread.pop(input.name, None):
            differences.append(f"the input {latest.input} was read, and is no longer listed")
            continue
        touched = any((r.size, r.stamp) != (input.size, input.stamp) for r in readings)
        again = reread == "all" or (touched and reread == "touched")
        if again and not _reads_the_same(input, readings, source, seed):
            differences.append(f"the input {input.name} has changed since it was read")
        if not latest.last:
            started, items = [input], sum(reading.items for reading in readings)
            usable = latest.offset and (latest.size, latest.stamp) == (input.size, input.stamp)
            resume = Resume(items, latest.offset, items - latest.items) if usable else Resume(items)
    return Remaining(started + list(unread.values()), resume, differences)


def known_inputs(inputs: Sequence[Input]) -> dict[str, Input]:
    """By the name or the path that a reading may have."""
    return {input.path: input for input in inputs} | {input.name: input for input in inputs}


def read_receipt(root: Path, file: File) -> Receipt:
    return msgspec.json.decode(read_checked(root, file), type=Receipt)


def reads_as(
    records: Iterator[Record],
    reading: Reading,
    seed: int,
    each: Callable[[list[Record]], object] = len,
) -> bool:
    """Whether the next records are those of a reading. `each` sees them, some at a time."""
    fingerprint = Fingerprint()
    covered = itertools.islice(records, reading.items)
    while batch := list(itertools.islice(covered, 32)):
        fingerprint.add(batch, hash_texts(batch, seed)[0])
        each(batch)
    return fingerprint.hexdigest() == reading.sha256


def _by_input(root: Path, receipts: Sequence[File]) -> Iterator[list[Reading]]:
    readings: list[Reading] = []
    for file in receipts:
        for reading in read_receipt(root, file).readings:
            readings.append(reading)
            if reading.last:
                yield readings
                readings = []
    if readings:
        yield readings


def _reads_the_same(input: Input, readings: list[Reading], source: SourceRecipe, seed: int) -> bool:
    records = read_records(input, source)
    try:
        if not all(reads_as(records, reading, seed) for reading in readings):
            return False
        return not readings[-1].last or all(text is Blank.LINE for _, text, _, _ in records)
    except InputError:
        if input.remote:  # more likely the network than the file
            raise
        return False
