"""Finds the names of special tokens in text."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence


class Names:
    """Any of some names, and the longest where several start alike.

    >>> names = Names(["<s>", "</s>", "<s>x", "[CLS]"])
    >>> names.pattern.findall("a<s>x</s>"), names.occur_in("<b>[SEP]")
    (['<s>x', '</s>'], False)
    """

    def __init__(self, names: Iterable[str]) -> None:
        ordered = sorted(set(names) - {""})
        self._names = tuple(ordered)
        by_start = {c: _tree(list(alike)) for c, alike in itertools.groupby(ordered, _first)}
        self.pattern = re.compile("|".join(by_start.values()) or "(?!)")
        self._by_start = [(first, re.compile(tree).search) for first, tree in by_start.items()]

    def at_end_of(self, text: str) -> bool:
        """Whether a text ends with one."""
        return text.endswith(self._names)

    def occur_in(self, text: str) -> bool:
        """Most texts lack even a first character, and `in` sees that at the speed of memory."""
        for first, search in self._by_start:  # noqa: SIM110, as `any` would double the cost
            if first in text and search(text):
                return True
        return False


def _first(name: str) -> str:
    return name[:1]


def _tree(names: Sequence[str]) -> str:
    """A pattern for sorted names that tries no common start twice: there may be thousands."""
    if len(names) == 1:
        return re.escape(names[0])
    common = os.path.commonprefix(names)  # noqa: RUF071, as these are not paths
    rests = itertools.groupby((name[len(common) :] for name in names), _first)
    branches = [_tree(list(alike)) for _, alike in rests]
    return f"{re.escape(common)}(?:{'|'.join(reversed(branches))})"  # an empty rest comes last
