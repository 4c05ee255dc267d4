"""A bounded cache for values that are slow to make, and that many threads want at once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

V = TypeVar("V")


@dataclass(eq=False)
class _Entry(Generic[V]):
    weight: int
    value: V | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class Memo(Generic[V]):
    """Keeps the values used last, up to a total weight of `room`, and always the very last.

    Of the threads that want one value, the first makes it and the others wait.

    >>> memo = Memo(room=10)
    >>> memo.get("a", lambda: "made", weight=6), memo.get("a", lambda: "made again", weight=6)
    ('made', 'made')
    >>> memo.get("b", lambda: "other", weight=6), memo.get("a", lambda: "made again", weight=6)
    ('other', 'made again')
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._used = 0
        self._entries: OrderedDict[Hashable, _Entry[V]] = OrderedDict()
        self._lock = threading.Lock()

    def get(
        self,
        key: Hashable,
        make: Callable[[], V],
        weight: int,
        still_good: Callable[[V], bool] = lambda value: True,
    ) -> V:
        entry = self._entry(key, weight)
        with entry.lock:
            if entry.value is None or not still_good(entry.value):
                entry.value = make()
            return entry.value

    def _entry(self, key: Hashable, weight: int) -> _Entry[V]:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = _Entry(weight)
                self._used += weight
            self._entries.move_to_end(key)
            while self._used > self._room and len(self._entries) > 1:
                self._used -= self._entries.popitem(last=False)[1].weight
            return self._entries[key]
