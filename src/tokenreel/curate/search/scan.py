"""A worker's task: find passages in some shards. Running it twice gives the same result."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import NONE, Ints, ranges
from tokenreel.curate.search.finder import Finder
from tokenreel.curate.search.passages import Passage, Speller
from tokenreel.errors import MismatchError
from tokenreel.store.array import TokenArray
from tokenreel.store.catalog import Catalog
from tokenreel.store.snapshot import Snapshot

_CHUNK = 2**19  # tokens; they stay in the processor's cache from being checked to being compared

_catalog = Catalog()


class Task(NamedTuple):
    """Consecutive shards of one split."""

    dataset: str  # an absolute path, or a URL
    source: str
    split: str
    shards: range
    digest: str  # of the split, through those
    passages: tuple[Passage, ...]
    limit: float  # it may stop once it has found more documents than this


class Hits(NamedTuple):
    """Places where passages stand, in order. Each array is (hits,)."""

    documents: Ints  # in the split
    starts: Ints  # the first token that has any of it, in the document
    stops: Ints
    passages: Ints


def scan(task: Task) -> Hits:
    snapshot = _catalog.open(task.dataset)
    table = snapshot.split(task.source, task.split)
    if table.digest(task.shards.stop) != task.digest:
        raise MismatchError(f"{task.dataset} has changed during the search. Search again.")
    array = TokenArray.of(table, task.shards.stop)
    scanner = _scanner(speller_of(snapshot), task.passages, array.dtype)
    found = [Hits(NONE, NONE, NONE, NONE)]
    documents: set[int] = set()
    start, stop = array.token_starts[[task.shards.start, task.shards.stop]].tolist()
    for first in range(start, stop, _CHUNK):
        if len(documents) > task.limit:
            break
        length = min(_CHUNK + scanner.reach, stop - first)
        places = scanner.find(array.read(np.array([first]), np.array([length])))
        if places.size:
            found.append(scanner.in_documents(array, places[:, places[0] < _CHUNK], first))
            documents.update(found[-1].documents.tolist())
    return Hits._make(np.concatenate(found, axis=1))


def speller_of(snapshot: Snapshot) -> Speller:
    return _speller(snapshot.tokenizer_json(), snapshot.header.tokenizer.vocab_size)


class _Scanner:
    """Spells out the tokens around any passage's inner words, and looks for the passages there."""

    def __init__(
        self, speller: Speller, passages: tuple[Passage, ...], dtype: np.dtype[Any]
    ) -> None:
        self._speller = speller
        self._sizes = np.array([len(passage.spelled) for passage in passages])  # (passages,)
        self._not_first = np.array([passage.not_first for passage in passages])  # (passages,)
        self.reach = int(self._sizes.max())  # a passage has no more tokens than bytes
        self._in_text = Finder([np.frombuffer(passage.spelled, np.uint8) for passage in passages])
        self._in_tokens = None  # if any passage has no inner words, every token is spelled out
        if all(passage.inner for passage in passages):
            self._in_tokens = Finder(
                [np.array(passage.inner).astype(dtype) for passage in passages]
            )

    def find(self, tokens: NDArray[Any]) -> Ints:
        """As (4, hits): each one's first token, stop, passage, and first byte in that token."""
        near = None
        if self._in_tokens:
            starts, which = self._in_tokens.find(tokens)
            if not len(starts):
                return np.empty((4, 0), np.int64)
            near = _covered(starts - self._sizes[which], starts + self._sizes[which], len(tokens))
        text, edges = self._speller.spell(tokens if near is None else tokens[near])
        starts, which = self._in_text.find(text)
        firsts = edges.searchsorted(starts, "right") - 1
        lasts = edges.searchsorted(starts + self._sizes[which]) - 1
        inside = starts - edges[firsts]
        if near is None:
            return np.array([firsts, lasts + 1, which, inside])
        unbroken = near[lasts] - near[firsts] == lasts - firsts
        return np.array([near[firsts], near[lasts] + 1, which, inside])[:, unbroken]

    def in_documents(self, array: TokenArray, places: Ints, base: int) -> Hits:
        """Those that `find` gave for the tokens from `base` on, and that lie in one document."""
        firsts, stops, which, inside = places[:, np.lexsort(places[::-1])]
        documents = array.document_at(base + firsts)
        begins, ends = array.document_spans(documents)
        added_space = self._not_first[which] & (base + firsts == begins) & (inside == 0)
        real = (base + stops <= ends) & ~added_space
        hits = documents, base + firsts - begins, base + stops - begins, which
        return Hits._make(column[real] for column in hits)


def _covered(starts: Ints, stops: Ints, size: int) -> Ints:
    """Each index below `size` that is in any of some stretches, once."""
    order = np.argsort(starts)
    reach = np.minimum(np.maximum.accumulate(stops[order]), size)
    firsts = np.maximum(starts[order], np.append(0, reach[:-1]))
    return ranges(firsts, reach - firsts)[1]


_speller = functools.lru_cache(maxsize=1)(Speller)
_scanner = functools.lru_cache(maxsize=1)(_Scanner)
