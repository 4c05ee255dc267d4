"""Which replicas there are, and the order in which a rank prefers them."""

import socket
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Replica(NamedTuple):
    """One server."""

    address: str
    name: str  # the host as it was given, which its certificate must have


def preferred(replicas: Sequence[T], rank: int) -> list[T]:
    """Ranks take turns among the replicas. Those that share one take turns among the others.

    So the ranks are spread evenly, and so are those of a replica that is lost.

    >>> ["".join(preferred("abcd", rank)) for rank in (0, 1, 4, 8)]
    ['abcd', 'bcda', 'acdb', 'adbc']
    """
    left = list(replicas)
    order = []
    while left:
        rank, turn = divmod(rank, len(left))
        order.append(left[turn])
        left = left[turn + 1 :] + left[:turn]
    return order


def look_up(host: str, port: int) -> list[Replica]:
    """A name with several addresses stands for all of them."""
    as_given = [Replica(f"{host}:{port}", host.strip("[]"))]
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return as_given  # gRPC says why, and the name may yet appear
    # A server with both kinds of address is one server.
    four = sorted({str(address[0]) for family, *_, address in found if family == socket.AF_INET})
    six = sorted({f"[{address[0]}]" for family, *_, address in found if family == socket.AF_INET6})
    addresses = four or six
    return [Replica(f"{ip}:{port}", host) for ip in addresses] if len(addresses) > 1 else as_given
