"""Documents as people know them: by their input, line and id, and as text."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Bools, Ints, by_shard
from tokenreel.errors import NotFoundError, UsageError
from tokenreel.store.array import TokenArray
from tokenreel.store.parts import Part, parts_of
from tokenreel.store.snapshot import Snapshot
from tokenreel.store.tokenizer import load_tokenizer
from tokenreel.stream.bound import BoundPlan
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
    specials: set[int]
    note: str  # why tokens are shown as numbers, if they are

    def parts(self, ids: NDArray[Any], trained: Bools | None) -> tuple[Part, ...]:
        return parts_of(ids, trained, self.specials, self.decode)

    def read(self, array: TokenArray, start: int, length: int) -> tuple[Part, ...]:
        """Some tokens of one document."""
        span = np.array([start]), np.array([length])
        [masked] = array.has_mask(span[0])
        return self.parts(array.read(*span), array.trained(*span) if masked else None)


def describe_documents(array: TokenArray, source: str, numbers: Ints) -> list[Document]:
    starts, stops = array.document_spans(numbers)
    columns = numbers.tolist(), (stops - starts).tolist(), array.origins(numbers)
    return [
        Document(source, number, tokens, *origin)
        for number, tokens, origin in zip(*columns, strict=True)
    ]


def describe_in_run(bound: BoundPlan, documents: Ints) -> list[Document]:
    """Documents by their numbers across a run."""
    described: dict[int, Document] = {}
    for source, where, numbers in by_shard(bound.document_bases, documents):
        pin, array, _ = bound.sources[source]
        described |= zip(where.tolist(), describe_documents(array, pin.name, numbers), strict=True)
    return [described[index] for index in range(len(documents))]


def decoder(snapshot: Snapshot, *mixed_in: Snapshot) -> Decoder:
    infos = [dataset.info for dataset in (snapshot, *mixed_in)]
    named = (token for i in infos for token in (i.eos_id, i.bos_id, *i.special_ids.values()))
    specials = {token for token in named if token is not None}
    try:
        return Decoder(load_tokenizer(snapshot.tokenizer_json()).decode, specials, "")
    except (NotFoundError, UsageError) as error:
        note = f"The text is shown as ids: {error}"
        return Decoder(lambda ids: " ".join(map(str, ids)), specials, note)
