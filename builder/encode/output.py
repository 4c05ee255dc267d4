"""Collects what a worker makes of some records: a shard for each split, counts and hashes."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from tokenreel.builder.encode.encoded import Document, Tokens
from tokenreel.builder.encode.task import MOST_LISTED, Fault, Outcome, Task
from tokenreel.builder.fields import write_shard_fields
from tokenreel.builder.inputs.records import Record
from tokenreel.builder.resume.receipts import Fingerprint
from tokenreel.store.manifest import SPLITS, Split
from tokenreel.store.shard import DTYPES, ShardWriter, dtype_for
from tokenreel.store.writer import unit_stem

# A document, with its input's name, its line, its record's id and its fields' values.
Written = tuple[Document, str, int, str | None, Sequence[Any]]


class Output:
    """The task's outcome number `index`, while it is being made.

    `before` and `after` are put around each document.
    """

    def __init__(
        self, task: Task, index: int, before: tuple[Tokens, ...], after: tuple[Tokens, ...]
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.wrapping = len(before) + len(after)
        self._task = task
        self._index = index
        self._before = before
        self._after = after
        self._folder = task.folder_of(index)
        self._dtype = dtype_for(task.tokenizer.vocab_size)
        self._fields = task.source.named_fields
        self._writers: dict[Split, ShardWriter] = {}
        self._values: dict[Split, list[tuple[Sequence[Any], str, int]]] = {s: [] for s in SPLITS}
        self._fingerprints: list[Fingerprint] = []  # one for each piece begun
        self._skipped: list[Fault] = []
        self._doubts: dict[str, Fault] = {}

    def following(self) -> "Output":
        self._task.folder_of(self._index + 1).mkdir(exist_ok=True)
        return Output(self._task, self._index + 1, self._before, self._after)

    @property
    def pieces_begun(self) -> int:
        return len(self._fingerprints)

    def begin(self, pieces: int) -> None:
        self._fingerprints += [Fingerprint() for _ in range(self.pieces_begun, pieces)]

    def note_read(self, owners: list[int], records: list[Record], keys: list[bytes]) -> None:
        """The first records were read, from the pieces in `owners`."""
        first = 0
        for owner, run in itertools.groupby(owners):
            stop = first + len(list(run))
            self.begin(owner + 1)
            self._fingerprints[owner].add(records[first:stop], keys[first:stop])
            first = stop

    def note_skipped(self, fault: Fault) -> None:
        if len(self._skipped) < MOST_LISTED:
            self._skipped.append(fault)

    def note_doubt(self, fault: Fault) -> None:
        self._doubts.setdefault(fault.broken.reason, fault)
        self.counts["doubtful"] += 1

    def write(self, split: Split, written: list[Written]) -> None:
        documents, inputs, lines, ids, values = zip(*written, strict=True)
        task = self._task
        if split not in self._writers:
            stem = unit_stem(split, task.number)
            self._writers[split] = ShardWriter(self._folder, stem, self._dtype, bool(task.masking))
        before, after = self._before, self._after
        parts = [part for document in documents for part in (*before, document.tokens, *after)]
        self._writers[split].add(
            np.concatenate(parts, dtype=DTYPES[self._dtype], casting="unsafe"),
            [len(document.tokens) + self.wrapping for document in documents],
            inputs,
            lines,
            ids,
        )
        if masks := [document.trained for document in documents if document.trained is not None]:
            trained = np.concatenate(masks)
            self._writers[split].add_mask(trained)
            self.counts["trained_tokens"] += int(np.count_nonzero(trained))
        if self._fields:
            rows = (row or [None] * len(self._fields) for row in values)
            self._values[split] += zip(rows, inputs, lines, strict=True)
        if task.source.id_key != "id":
            self.counts["without_id"] += ids.count(None)

    def finish(self, complete: bool) -> Outcome:
        shards = {split: writer.finish() for split, writer in self._writers.items()}
        firsts = []
        for split, shard in shards.items() if self._fields else ():
            stem = unit_stem(split, self._task.number)
            columns = zip(*self._values[split], strict=True)
            made = write_shard_fields(self._folder, stem, self._fields, *columns)
            shards[split] = replace(shard, files=shard.files | {"fields": made.file})
            self.counts.update(made.counts)
            firsts += made.firsts
        readings = [(read.items, read.hexdigest()) for read in self._fingerprints]
        doubts = list(self._doubts.values())
        counts = dict(+self.counts)
        return Outcome(shards, counts, readings, complete, self._skipped, doubts, sorted(firsts))
