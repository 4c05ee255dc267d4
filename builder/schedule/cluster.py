"""Runs a build's units on a Dask cluster. Workers write the shards; only counts come back."""

import socket
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any, Self

from tokenreel.builder.encode.task import Outcome, Task
from tokenreel.builder.encode.unit import encode_unit
from tokenreel.errors import BuildError, MismatchError, TokenreelError
from tokenreel.scheduler import connect

_RECOUNT_SECONDS = 1


class Cluster:
    """Stands in for a `Pool`. Dask runs a task again if its worker dies."""

    def __init__(self, address: str, note: Callable[[str], None]) -> None:
        self._client = connect(address)
        self._address, self._versions = address, _versions()
        self._threads, self._counted = 0, 0.0
        self._executor = self._client.get_executor(pure=False)
        try:
            if not (found := self._client.run(_versions, on_error="return")):
                note(f"waiting for workers to join {address}")
            for worker, versions in found.items():
                if not isinstance(versions, OSError):  # one that has just died
                    _check(self._versions, versions, worker)
        except BaseException:
            self._client.close()
            raise

    @property
    def workers(self) -> int:
        if time.monotonic() > self._counted + _RECOUNT_SECONDS:
            try:
                self._threads = sum(self._client.nthreads().values())
            except Exception:  # each of Dask's layers has its own way to say that it is closed
                raise self._lost() from None
            self._counted = time.monotonic()
        return max(self._threads, 1)

    def submit(
        self, function: Callable[[Task], list[Outcome]], task: Task
    ) -> Future[list[Outcome]]:
        spool = task.folder / "spool"
        sent = spool.read_bytes() if task.bucket and spool.exists() else None
        try:
            remote = self._executor.submit(_encode, task, self._versions, sent)
        except Exception:
            raise self._lost() from None
        local: Future[list[Outcome]] = Future()
        local.add_done_callback(lambda _: remote.cancel())

        def pass_on(done: Future[list[Outcome]]) -> None:
            if local.set_running_or_notify_cancel():
                try:
                    local.set_result(done.result())
                except (TokenreelError, OSError) as error:
                    local.set_exception(error)
                except CancelledError:
                    local.set_exception(self._lost())
                except Exception as error:
                    local.set_exception(BuildError(f"a unit failed on the cluster: {error!r:.500}"))

        remote.add_done_callback(pass_on)
        return local

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def _lost(self) -> BuildError:
        return BuildError(f"lost the scheduler at {self._address}. The same command carries on.")


def _versions() -> dict[str, str]:
    from importlib import metadata

    import tokenizers

    return {"tokenreel": metadata.version("tokenreel"), "tokenizers": tokenizers.__version__}


def _check(ours: dict[str, str], theirs: Any, worker: str) -> None:
    if theirs != ours:
        raise MismatchError(
            f"the Dask worker {worker} has {theirs}, and this has {ours}, so it may give other "
            "ids. Install the same versions there, or stop that worker."
        )


def _encode(task: Task, versions: dict[str, str], spool: bytes | None) -> list[Outcome]:
    """On a worker, which may have joined after the build began."""
    _check(versions, _versions(), f"on {socket.gethostname()}")
    if not task.bucket:
        if not task.folder.is_dir():
            raise BuildError(
                f"a worker on {socket.gethostname()} cannot see {task.root}. Build into a folder "
                "that all workers have at the same path, or into a bucket."
            )
        return encode_unit(task)
    with tempfile.TemporaryDirectory(prefix="tokenreel-") as name:
        folder, pieces = Path(name), task.pieces
        if spool is not None:
            (folder / "spool").write_bytes(spool)
            pieces = [p._replace(part=p.part._replace(spool=folder / "spool")) for p in pieces]  # type: ignore[call-arg]
        return encode_unit(task._replace(folder=folder, pieces=pieces))
