"""Runs independent tasks: on a Dask cluster, or in processes here."""

import contextlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from tokenreel.errors import TokenreelError, UnavailableError, UsageError, require
from tokenreel.extras import needs
from tokenreel.pool import Pool, usable_cores

if TYPE_CHECKING:
    import distributed

_CONNECT_SECONDS = 20


def connect(address: str) -> "distributed.Client":
    if not re.fullmatch(r"((tcp|tls)://)?(\[[0-9A-Fa-f:.]+\]|[\w.-]+):\d{1,5}", address):
        raise UsageError(f"{address!r} is not a scheduler's address. Write tcp://HOST:PORT.")
    with needs("dask"):
        import distributed
    try:
        return distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except OSError:
        raise UnavailableError(
            f"no Dask scheduler answered at {address}. Start one with `dask scheduler`."
        ) from None
    except (ValueError, TypeError) as error:
        raise UsageError(f"cannot use the scheduler {address}: {error}") from None


@contextlib.contextmanager
def running(
    address: str | None, workers: int | None = None
) -> Iterator[Callable[..., Future[Any]]]:
    """Gives a `submit` for tasks that can safely be run again. With no address, they run here."""
    require(not (address and workers), "a Dask cluster has its own workers. Leave out --workers.")
    if not address:
        with Pool(workers or usable_cores()) as pool:
            yield pool.submit
        return
    with connect(address) as client:
        try:
            yield client.get_executor(pure=False).submit
        except TokenreelError:
            raise
        except Exception as error:  # each of Dask's layers has its own way to say that it is lost
            raise UnavailableError(
                f"the work failed on the cluster at {address}: {error!r:.500}. Check that its "
                "workers have this release of tokenreel. The same command carries on."
            ) from None
