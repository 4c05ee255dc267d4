"""Finds the inputs of an append that the source already holds, under another name or split."""

from collections.abc import Mapping

from tokenreel.builder.inputs.records import Input
from tokenreel.builder.resume.receipts import Reading, Remaining, reads_the_same
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.store.manifest import Split

_MOST_COMPARED = 4  # earlier inputs of one size: each costs a reading of the new one


def without_copies(
    left: Remaining,
    read: Mapping[Split, list[list[Reading]]],
    source: SourceRecipe,
    seed: int,
    warnings: list[str],
) -> Remaining:
    """A copy has the size, the texts and the ids of an input that was read to its end."""
    by_size: dict[int, list[list[Reading]]] = {}
    for readings in (one for feed in read.values() for one in feed if one[-1].last):
        by_size.setdefault(readings[-1].size, []).append(readings)

    def is_new(input: Input) -> bool:
        last_part = input.name.rpartition("/")[2]
        alike = by_size.get(input.size, [])
        likeliest = sorted(alike, key=lambda one: not one[-1].input.endswith(last_part))
        for readings in likeliest[:_MOST_COMPARED]:
            if reads_the_same(input, readings, source, seed):
                warnings.append(f"{input.name} is left out: it was read as {readings[-1].input}.")
                return False
        return True

    started = left.inputs[: bool(left.resume.items)]
    return left._replace(inputs=started + list(filter(is_new, left.inputs[len(started) :])))
