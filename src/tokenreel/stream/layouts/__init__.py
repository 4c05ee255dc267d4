"""A layout cuts a source's tokens into numbered rows. Appending shards renumbers none of them."""

from collections.abc import Callable

from tokenreel.store.array import TokenArray
from tokenreel.stream.layouts.base import Layout
from tokenreel.stream.layouts.bestfit import BestFit
from tokenreel.stream.layouts.documents import Documents
from tokenreel.stream.layouts.packed import Packed
from tokenreel.stream.settings import Settings

LAYOUTS: dict[str, Callable[[TokenArray, Settings], Layout]] = {
    "packed": Packed,
    "documents": Documents,
    "bestfit": BestFit,
}
