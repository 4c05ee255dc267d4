"""Finds documents by their ids, or by the inputs that they came from.

A large shard's ids are looked for in a list of their hashes, which is made once and kept in the
cache. It is a tenth of the size of the origins, and needs no parsing.
"""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh32_intdigest

from tokenreel.arrays import Ints
from tokenreel.store.array import TokenArray
from tokenreel.store.cached import cache_home, read_sealed, sealed, write_cached
from tokenreel.store.checksums import seed_of
from tokenreel.store.origins import OriginsFile, Wanted

_HASH = np.dtype("<u4")
_LEAST_CACHED = 2**15  # bytes of origins
_SIEVE_SHIFT = 10  # a hash without these bits indexes a table of 4 MB


class Found(NamedTuple):
    """Pairs of a document and a name that it matches, in the order of the documents."""

    documents: Ints  # (pairs,)
    names: Ints  # (pairs,) indexes into those wanted


def find_documents(array: TokenArray, wanted: Sequence[Wanted]) -> Found:
    """This goes through the shards once, however many are wanted."""
    stored = array.stored
    finders = [finder for finder in (_ById(wanted), _ByInput(wanted)) if finder.names]
    matches = [
        (first + number, name, input)
        for shard, first in zip(stored.shards, stored.document_starts.tolist(), strict=False)
        for finder in finders
        for number, name, input in finder.find(shard.origins())
    ]
    # A path stands for the last parts of others only if no input has exactly that name.
    inputs = {input for finder in finders for input in finder.inputs}
    pairs = [
        (document, name)
        for document, name, input in matches
        if wanted[name].input == input or wanted[name].input not in inputs
    ]
    documents, names = np.array(sorted(pairs), np.int64).reshape(-1, 2).T
    if stored is array or not pairs:
        return Found(documents, names)
    return _as_picked(array, stored.document_spans(documents)[0], names)


def _as_picked(array: TokenArray, starts: Ints, names: Ints) -> Found:
    """The documents of a view that are stored at `starts`, which are sorted."""
    pairs: list[tuple[int, int]] = []
    for shard, first in enumerate(array.document_starts[:-1].tolist()):
        picks = array.stored_starts(np.arange(first, array.document_starts[shard + 1]))
        low, high = starts.searchsorted(picks), starts.searchsorted(picks, "right")
        for number in np.flatnonzero(low < high).tolist():
            pairs += ((first + number, name) for name in names[low[number] : high[number]])
    return Found(*np.array(pairs, np.int64).reshape(-1, 2).T)


class _ById:
    """Finds documents by id. Each match is a number, an index into `wanted`, and an input."""

    def __init__(self, wanted: Sequence[Wanted]) -> None:
        self._wanted = wanted
        self.inputs: set[str] = set()  # those seen so far that might be wanted
        self.names: dict[str | None, list[int]] = {}
        for name, one in enumerate(wanted):
            for text in one.ids():
                self.names.setdefault(text, []).append(name)
        self._hashes = np.sort(_hashed(list(self.names)))
        self._sieve = np.zeros(2 ** (32 - _SIEVE_SHIFT), np.bool_)
        self._sieve[self._hashes >> _SIEVE_SHIFT] = True

    def find(self, origins: OriginsFile) -> Iterator[tuple[int, int, str]]:
        hashes = _id_hashes(origins)
        near = np.flatnonzero(self._sieve[hashes >> _SIEVE_SHIFT])
        at = self._hashes.searchsorted(hashes[near]) % len(self._hashes)
        if likely := near[self._hashes[at] == hashes[near]].tolist():
            for number, origin in zip(likely, origins.at(likely), strict=True):
                self.inputs.add(origin.input)
                for name in self.names.get(origin.id, ()):
                    if self._wanted[name].matches(origin):
                        yield number, name, origin.input


class _ByInput:
    """Likewise, for names that have an input and no id. This reads the origins themselves."""

    def __init__(self, wanted: Sequence[Wanted]) -> None:
        self._wanted = wanted
        self.inputs: set[str] = set()  # those seen so far that might be wanted
        self.names: dict[str, dict[int | None, list[int]]] = {}  # by file name, and then by line
        for name, one in enumerate(wanted):
            if one.id is None and one.input is not None:
                lines = self.names.setdefault(PurePath(one.input).name, {})
                lines.setdefault(one.line, []).append(name)

    def find(self, origins: OriginsFile) -> Iterator[tuple[int, int, str]]:
        for run in origins.runs():
            if lines := self.names.get(run.input.rpartition("/")[2]):
                self.inputs.add(run.input)
                for index, line in enumerate(run.lines):
                    for name in (*lines.get(None, ()), *lines.get(line + origins.line_offset, ())):
                        if self._wanted[name].matches(origins.origin(run, index)):
                            yield run.first + index, name, run.input


def _id_hashes(origins: OriginsFile) -> NDArray[np.uint32]:
    sha256 = origins.file.sha256
    path = cache_home() / "ids" / sha256[:2] / f"{sha256}.ids"
    worth_keeping = origins.file.size >= _LEAST_CACHED
    if worth_keeping and (kept := read_sealed(path, "index", seed_of(sha256))):
        return np.frombuffer(kept, _HASH)
    hashes = _hashed([text for run in origins.runs() for text in run.ids or [""] * len(run.lines)])
    if worth_keeping:
        write_cached(path, sealed(hashes.tobytes(), seed_of(sha256)))
    return hashes


def _hashed(ids: Sequence[str | None]) -> NDArray[np.uint32]:
    return np.array([xxh32_intdigest((text or "").encode()) for text in ids], _HASH)
