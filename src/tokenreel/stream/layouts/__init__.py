"""A layout cuts a source's tokens into numbered rows. Appending shards renumbers none of them."""

from tokenreel.stream.layouts.base import Layout
from tokenreel.stream.layouts.bestfit import BestFit
from tokenreel.stream.layouts.documents import Documents
from tokenreel.stream.layouts.packed import Packed

LAYOUTS: dict[str, type[Layout]] = {
    "packed": Packed,
    "documents": Documents,
    "bestfit": BestFit,
}
