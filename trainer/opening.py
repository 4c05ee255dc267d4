"""What a new loader starts from: a backend, and a plan."""

import os
from collections.abc import Sequence

from tokenreel.errors import UsageError
from tokenreel.stream.plan.following import wait_for_dataset
from tokenreel.stream.plan.homes import resolve_again
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.state import basis_for
from tokenreel.stream.settings import Settings
from tokenreel.trainer.backends.base import Backend
from tokenreel.trainer.backends.embedded import Embedded
from tokenreel.wire.security import Security, Tls


def open_backend(
    dataset: str | os.PathLike[str],
    server: str | Sequence[str] | None,
    token: str | None,
    tls: Tls | None,
    rank: int,
    timeout: float,
) -> Backend:
    if not isinstance(dataset, str | os.PathLike):
        raise UsageError(f"dataset is {dataset!r}. Give a folder, a URL, or a name on a server.")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise UsageError(f"timeout is {timeout!r}. Use a number of seconds above zero.")
    if server is None:
        return Embedded(os.fspath(dataset), rank, timeout)
    from tokenreel.trainer.backends.remote import Remote  # gRPC is slow to import

    return Remote(os.fspath(dataset), server, Security.find(token, tls), rank, timeout)


def first_plan(backend: Backend, asked: Settings, saved: Plan | None, timeout: float) -> Plan:
    """The plan that a saved state is then compared with, or without one, that of a new run."""
    basis = basis_for(asked, saved)
    if isinstance(basis, Plan):
        return basis
    wait_for_dataset(basis, backend.exists, timeout)
    if saved:
        return resolve_again(basis, backend.resolve, backend.beside)
    plan = backend.resolve(basis)
    if plan.masked:
        backend.resolve(plan)  # refuses one that would cut conversations
    return plan
