"""Tokenize once, then stream exact, resumable batches to any number of trainers.

The names in `__all__`, and those in `tokenreel.trainer.adapters`, are the whole public Python
surface. They load on first use, so importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenreel.errors import (
    AccessError,
    BuildError,
    DataError,
    InputError,
    MismatchError,
    NotFoundError,
    TokenreelError,
    UnavailableError,
    UsageError,
)

if TYPE_CHECKING:
    from tokenreel.builder.api import build
    from tokenreel.curate.query import query
    from tokenreel.curate.select import select
    from tokenreel.order.timeline import Cursor
    from tokenreel.stream.dataset import Dataset, open_dataset
    from tokenreel.stream.settings import Settings
    from tokenreel.trainer.batch import Batch
    from tokenreel.trainer.loader import Loader
    from tokenreel.trainer.step import Step
    from tokenreel.wire.security import Tls

__all__ = [
    "AccessError",
    "Batch",
    "BuildError",
    "Cursor",
    "DataError",
    "Dataset",
    "InputError",
    "Loader",
    "MismatchError",
    "NotFoundError",
    "Settings",
    "Step",
    "Tls",
    "TokenreelError",
    "UnavailableError",
    "UsageError",
    "build",
    "open_dataset",
    "query",
    "select",
]

_HOMES = {
    "Batch": "trainer.batch",
    "Cursor": "order.timeline",
    "Dataset": "stream.dataset",
    "Loader": "trainer.loader",
    "Settings": "stream.settings",
    "Step": "trainer.step",
    "Tls": "wire.security",
    "build": "builder.api",
    "open_dataset": "stream.dataset",
    "query": "curate.query",
    "select": "curate.select",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("tokenreel")
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenreel' has no attribute {name!r}")
    extra = "query" if _HOMES[name].startswith("curate") else "build"
    with import_module("tokenreel.extras").needs(extra):
        return getattr(import_module(f"tokenreel.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
