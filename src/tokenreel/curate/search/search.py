"""Searches a whole dataset, and says where each match came from and which steps had it."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import asdict

from tokenreel.arrays import Ints, bounded_parts, groups
from tokenreel.curate.documents import Documents
from tokenreel.curate.run import SavedRun, State
from tokenreel.curate.search.scan import Hits, Task, scan, speller_of
from tokenreel.errors import require
from tokenreel.pool import usable_cores
from tokenreel.scheduler import running
from tokenreel.store.catalog import Catalog
from tokenreel.store.tokenizer import load_tokenizer
from tokenreel.stream.inspect.documents import describe_documents
from tokenreel.stream.inspect.locate import places_with, through_next_pass
from tokenreel.values import Value, check_text

T = TypeVar("T")

MAX_PASSAGE = 2**16  # characters
_TASK_TOKENS = 2**27  # a tenth of a second, at best
_TASKS_AHEAD = 512  # on a cluster
_MOST_SHOWN = 10  # matches in one document
_AROUND = 12  # tokens of context on each side


class Match(Value, frozen=True):
    """One place in a document."""

    passage: int  # the index of the text that was found
    start: int  # its first token, in the document
    tokens: int
    text: str  # with the words around it


class FoundDocument(Value, frozen=True, kw_only=True):
    """A document that has any of the texts."""

    source: str
    split: str
    number: int
    id: str | None
    input: str
    line: int
    tokens: int
    count: int  # of its matches
    matches: tuple[Match, ...]  # the first few
    steps: list[int] | None = None  # with a state: those before it whose rows had a match
    later_steps: list[int] | None = None  # those to come, through the next whole pass


class Workers(NamedTuple):
    """Who scans: a Dask cluster, or so many processes here."""

    scheduler: str | None = None
    processes: int | None = None


class Search:
    """Looks for some texts in all of a dataset's splits."""

    def __init__(self, dataset: str, texts: Sequence[str], state: State | None = None) -> None:
        check_text(texts, "the text to find")
        require(all(map(str.strip, texts)), "the text to find is empty. Give some words.")
        require(
            max(map(len, texts)) <= MAX_PASSAGE,
            f"a text to find can have {MAX_PASSAGE:,} characters. Look for a part of it.",
        )
        catalog = Catalog()
        snapshot = catalog.open(dataset)
        self._dataset = dataset if snapshot.elsewhere else os.fspath(snapshot.root)
        self.documents = Documents.of(snapshot)
        self._run = None if state is None else SavedRun(catalog, dataset, state)
        self._tokenizer = load_tokenizer(snapshot.tokenizer_json())
        passages = speller_of(snapshot).passages(self._tokenizer, texts)
        self._indexes = [index for index, passage in enumerate(passages) if passage.spelled]
        self._passages = tuple(passages[index] for index in self._indexes)
        self.unspellable = [index for index, passage in enumerate(passages) if not passage.spelled]
        require(
            self._passages,
            "the dataset's tokenizer has no tokens for some of this text. Look for a part of it.",
        )

    def find(
        self, limit: float, workers: Workers, progress: Callable[[int], None]
    ) -> Iterator[FoundDocument]:
        """In order, and one more than `limit` if there are more. `progress` gets tokens scanned."""
        left = limit + 1
        is_large = self.documents.array.tokens > _TASK_TOKENS
        with contextlib.closing(_scanned(self._tasks(limit + 1), workers, is_large)) as results:
            for (part, tokens), hits in results:
                progress(tokens)
                numbers = np.unique(hits.documents)
                numbers = numbers[: int(min(left, len(numbers)))]
                yield from self._described(part, numbers, hits)
                if not (left := left - len(numbers)):
                    return

    def _tasks(self, limit: float) -> Iterator[tuple[tuple[int, int], Task]]:
        """Each with its part, and how many tokens it has."""
        for part, (source, split, (table, count)) in enumerate(self.documents.parts):
            sizes = np.diff(table.token_starts[: count + 1])
            for some in bounded_parts(sizes, _TASK_TOKENS):
                shards = range(some.start, some.stop)
                pinned = self._dataset, source, split, shards, table.digest(some.stop)
                yield (part, int(sizes[some].sum())), Task(*pinned, self._passages, limit)

    def _described(self, part: int, numbers: Ints, hits: Hits) -> Iterator[FoundDocument]:
        source, split, _ = self.documents.parts[part]
        array = self.documents.arrays[part]
        own = [
            Hits._make(column[where] for column in hits)
            for _, where in itertools.islice(groups(hits.documents), len(numbers))
        ]
        steps = self._steps(part, numbers, own)
        begins = array.document_spans(numbers)[0].tolist()
        for index, document in enumerate(describe_documents(array, source, numbers)):
            matches = []
            for _, start, stop, passage in np.array(own[index])[:, :_MOST_SHOWN].T.tolist():
                first, last = max(start - _AROUND, 0), min(stop + _AROUND, document.tokens)
                tokens = array.read(np.array([begins[index] + first]), np.array([last - first]))
                text = self._tokenizer.decode(tokens.tolist()).strip("\ufffd")
                matches.append(Match(self._indexes[passage], start, stop - start, text))
            yield FoundDocument(
                **asdict(document),
                split=split,
                count=len(own[index].starts),
                matches=tuple(matches),
                **steps[index],
            )

    def _steps(self, part: int, numbers: Ints, hits: list[Hits]) -> list[dict[str, Any]]:
        if not (run := self._run):
            return [{} for _ in numbers]
        found: list[set[int]] = [set() for _ in numbers]
        for source, where, theirs in run.matches(self.documents.parts[part], numbers):
            within = through_next_pass(run.bound, source, run.step)
            within = range(max(within.stop, run.step))
            for index, places in zip(
                where, places_with(run.bound, source, theirs, within), strict=True
            ):
                _, starts, stops, _ = hits[index]
                found[index].update(
                    place.step
                    for place in places
                    if not (place.skipped or place.quarantined)
                    if ((starts < place.start + place.tokens) & (place.start < stops)).any()
                )
        return [
            {
                "steps": sorted(step for step in steps if step < run.step),
                "later_steps": sorted(step for step in steps if step >= run.step),
            }
            for steps in found
        ]


def _scanned(
    tasks: Iterator[tuple[T, Task]], workers: Workers, worth_sharing: bool
) -> Generator[tuple[T, Hits], None, None]:
    """The results in order, each with its task's label."""
    cores = workers.processes or usable_cores()
    if not workers.scheduler and (cores == 1 or not worth_sharing):
        yield from ((label, scan(task)) for label, task in tasks)
        return
    with running(*workers) as submit:
        coming = ((label, submit(scan, task)) for label, task in tasks)
        under_way = deque(
            itertools.islice(coming, _TASKS_AHEAD if workers.scheduler else 2 * cores)
        )
        while under_way:
            label, future = under_way.popleft()
            under_way += itertools.islice(coming, 1)
            yield label, future.result()
