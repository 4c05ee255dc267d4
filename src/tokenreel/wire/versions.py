"""Keeps two releases from misreading each other.

Every request and every reply lists, in its metadata, the features that it needs and those that its
sender has. Release 0.1 lists none and checks none, so each end checks both directions. Apart from
that, a field that the reader does not know is refused wherever it could change a batch.
"""

from collections.abc import Iterable, Set
from typing import Any, Literal, TypeVar

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tokenreel.errors import MismatchError
from tokenreel.stream.plan.features import FEATURES
from tokenreel.v1 import data_pb2 as pb
from tokenreel.wording import listed

M = TypeVar("M", bound=Message)
Side = Literal["client", "server"]
Metadata = tuple[tuple[str, str], ...]

NEEDS = "tokenreel-needs"
HAS = "tokenreel-has"
HINTS = range(2000, 2048)  # the numbers of fields that change no result, and so may be ignored

_OTHER: dict[Side, Side] = {"client": "server", "server": "client"}


def introduction(needs: Set[str]) -> Metadata:
    """The metadata that opens a request or a reply."""
    return (NEEDS, ",".join(sorted(needs))), (HAS, ",".join(sorted(FEATURES)))


def check_features(theirs: Iterable[Any] | None, needs: Set[str], side: Side) -> None:
    """Refuse a call if this end, `side`, or the other lacks a feature that the call needs."""
    for missing, lacking in (
        (_features(theirs, NEEDS) - FEATURES, side),
        (needs - _features(theirs, HAS), _OTHER[side]),
    ):
        if missing:
            raise MismatchError(
                f"this run needs {listed(sorted(missing))}, which the {lacking}'s release of "
                f"tokenreel does not have, so upgrade the {lacking}."
            )


def understood(message: M, reader: Side) -> M:
    """The message, unless it has a field that this release does not know.

    A plan inside it is not looked into. That is slow for a large one, so it is done where the plan
    is read.
    """
    unknown_fields: Any = UnknownFieldSet(message)
    for unknown in unknown_fields:
        if unknown.field_number not in HINTS:
            raise MismatchError(
                f"{message.DESCRIPTOR.name} has field {unknown.field_number}, which the {reader}'s "
                f"release of tokenreel does not know, so upgrade the {reader}."
            )
    for field, value in message.ListFields():
        kind = field.message_type
        if kind and kind is not pb.Plan.DESCRIPTOR and not kind.GetOptions().map_entry:
            for part in [value] if isinstance(value, Message) else value:
                understood(part, reader)
    return message


def _features(metadata: Iterable[Any] | None, key: str) -> set[str]:
    lists = (value for name, value in metadata or () if name == key)
    return {name.strip() for names in lists for name in names.split(",")} - {""}
