"""What an encoder makes of a record."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from tokenreel.arrays import Bools
from tokenreel.builder.inputs.records import Broken

Tokens = NDArray[Any]


class Document(NamedTuple):
    tokens: Tokens  # without what the encoder's `before` and `after` add
    trained: Bools | None = None  # (tokens,)
    remarks: tuple[str, ...] = ()  # the report's counts that it adds to


# Its document, or several if it is chunked; or its fault; or the count that it is skipped in.
Encoded = list[Document] | Broken | str
