"""Tokens as text, in parts that show which are special and which are trained."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Bools
from tokenreel.values import Value

LEGEND = "⟦⟧ is around a special token, and ⟪⟫ around what a loss mask trains"
_ESCAPES = {ord(mark): f"\\{mark}" for mark in "⟦⟧⟪⟫"}


class Part(Value, frozen=True):
    """One special token, or ordinary tokens that a loss mask treats alike."""

    text: str = ""
    tokens: int = 0
    special: bool = False
    trained: bool | None = None  # None if its document has no loss mask


def parts_of(
    ids: NDArray[Any],
    trained: Bools | None,
    specials: Collection[int],
    decode: Callable[[Sequence[int]], str],
) -> tuple[Part, ...]:
    special = np.isin(ids, list(specials))
    changes = special[1:] | special[:-1]
    if trained is not None:
        changes |= trained[1:] != trained[:-1]
    edges = [0, *(np.flatnonzero(changes) + 1).tolist(), len(ids)]

    def part(start: int, stop: int) -> Part:
        first = max(start - 1, 0)  # decoders drop a leading space, so one more token goes first
        before = decode(ids[first:start].tolist())
        text = decode(ids[first:stop].tolist())
        text = text[len(before) :] if text.startswith(before) else decode(ids[start:stop].tolist())
        is_trained = None if trained is None else bool(trained[start])
        return Part(text, stop - start, bool(special[start]), is_trained)

    return tuple(itertools.starmap(part, itertools.pairwise(edges)))


def marked(parts: Sequence[Part]) -> str:
    """As one text, for a terminal.

    >>> marked([Part("Q: ", trained=False), Part("A", trained=True), Part("<e>", 1, True, True)])
    'Q: ⟪A⟦<e>⟧⟫'
    """
    texts = []
    for trained, alike in itertools.groupby(parts, lambda part: part.trained):
        shown = ((part.text.translate(_ESCAPES), part.special) for part in alike)
        text = "".join(f"⟦{text}⟧" if special else text for text, special in shown)
        texts.append(f"⟪{text}⟫" if trained else text)
    return "".join(texts)
