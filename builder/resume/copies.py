"""Finds the inputs of an append that the source already holds, under another name or split."""

import contextlib
from collections.abc import Iterable, Iterator

from tokenreel.builder.inputs.formats import read_records
from tokenreel.builder.inputs.records import Input, Items
from tokenreel.builder.resume.receipts import Fingerprint, Reading, hash_texts, reads_the_same
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import InputError


class Originals:
    """Inputs that were read to their ends. A copy has the size, the texts and the ids of one."""

    def __init__(self, read: Iterable[list[Reading]], source: SourceRecipe, seed: int) -> None:
        self._source = source
        self._seed = seed
        self._by_size: dict[int, dict[tuple[int, str], list[list[Reading]]]] = {}
        for readings in read:
            if readings[-1].last:
                by_start = self._by_size.setdefault(readings[-1].size, {})
                by_start.setdefault((readings[0].items, readings[0].sha256), []).append(readings)

    def of(self, input: Input) -> str | None:
        """The name of the one that this is a copy of."""
        by_start = self._by_size.get(input.size, {})
        for start in self._starts(input, sorted({items for items, _ in by_start})):
            for readings in by_start.get(start, ()):
                if reads_the_same(input, readings, self._source, self._seed):
                    return readings[-1].input
        return None

    def _starts(self, input: Input, counts: list[int]) -> Iterator[tuple[int, str]]:
        """The hash of its first items, for each count, from one reading of it."""
        records, fingerprint = Items(read_records(input, self._source)), Fingerprint()
        with contextlib.suppress(InputError):  # the build will say so, in its turn
            for count in counts:
                for record in records.take(count - fingerprint.items):
                    fingerprint.add([record], hash_texts([record], self._seed)[0])
                yield count, fingerprint.hexdigest()
