"""A bounded cache for values that are slow to make, and that many threads want at once."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

V = TypeVar("V")


@dataclass(eq=False)
class _Entry(Generic[V]):
    value: V | None = None
    weight: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Memo(Generic[V]):
    """Keeps the values used last, up to a total weight of `room`, and always the very last.

    Of the threads that want one value, the first makes it and the others wait.

    >>> memo = Memo(room=10)
    >>> memo.get("a", lambda: "first", weigh=len), memo.get("a", lambda: "again", weigh=len)
    ('first', 'first')
    >>> memo.get("b", lambda: "heavier", weigh=len), memo.get("a", lambda: "again", weigh=len)
    ('heavier', 'again')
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
        weigh: Callable[[V], int],
        still_good: Callable[[V], bool] = lambda value: True,
    ) -> V:
        with self._lock:
            entry = self._entries.setdefault(key, _Entry())
            self._entries.move_to_end(key)
        with entry.lock:
            if entry.value is not None and still_good(entry.value):
                return entry.value
            try:
                value = make()
            except BaseException:  # what is refused takes no room
                with self._lock:
                    self._drop(key)
                raise
            self._keep(key, entry, value, weigh(value))
            return value

    def peek(self, key: Hashable) -> V | None:
        """A value, if it has been made. This waits for nothing."""
        entry = self._entries.get(key)
        return entry.value if entry else None

    def _keep(self, key: Hashable, entry: _Entry[V], value: V, weight: int) -> None:
        with self._lock:
            self._drop(key)
            entry.value = value
            entry.weight = weight
            self._entries[key] = entry
            self._used += weight
            while self._used > self._room and len(self._entries) > 1:
                self._drop(next(iter(self._entries)))

    def _drop(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._used -= entry.weight
