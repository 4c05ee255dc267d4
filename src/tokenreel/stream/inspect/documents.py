"""Documents as people know them: by their input, line and id, and as text."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokenreel.arrays import Ints, by_shard
from tokenreel.errors import NotFoundError, UsageError
from tokenreel.store.array import TokenArray
from tokenreel.store.origins import Wanted, matches, origins_at
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.snapshot import Snapshot
from tokenreel.store.tokenizer import load_tokenizer
from tokenreel.values import Value


class Document(Value, frozen=True):
    """A document of a run, and the record that it was made from."""

    source: str = ""  # its name in the run
    number: int = 0  # in that source's split, from 0
    tokens: int = 0
    input: str = ""
    line: int = 0  # or row, from 1
    id: str | None = None


class Decoder(NamedTuple):
    """Turns ids into text."""

    decode: Callable[[Sequence[int]], str]
    note: str  # why tokens are shown as numbers, if they are


def describe_documents(array: TokenArray, source: str, numbers: Ints) -> list[Document]:
    starts, stops = array.document_spans(numbers)
    lengths, found = np.subtract(stops, starts).tolist(), {}

    def describe(place: tuple[int, Ints, Ints]) -> None:
        shard, where, local = place
        files = array.shards[shard]
        origins = origins_at(files.open_origins(), files.line_offset, local.tolist())
        for i, origin in zip(where.tolist(), origins, strict=True):
            found[i] = Document(source, int(numbers[i]), lengths[i], *origin)

    in_flight(describe, list(by_shard(array.document_starts, numbers)))
    return [found[i] for i in range(len(numbers))]


def find_documents(array: TokenArray, wanted: Wanted) -> Iterator[int]:
    """The numbers of those that match. This scans the origins."""
    for shard, first in zip(array.shards, array.document_starts.tolist(), strict=False):
        for number in matches(shard.open_origins(), shard.line_offset, wanted):
            yield first + number


def decoder(snapshot: Snapshot) -> Decoder:
    try:
        return Decoder(load_tokenizer(snapshot.tokenizer_json()).decode, "")
    except (NotFoundError, UsageError) as error:
        return Decoder(lambda ids: " ".join(map(str, ids)), f"The text is shown as ids: {error}")
