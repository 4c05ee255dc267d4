"""Turns a missing optional package into one line with the install command."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenreel.errors import UsageError


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wrap imports of the packages that `extra` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "tokenreel").partition(".")[0]
        if package == "tokenreel":
            raise
        raise UsageError(
            f"this needs the package {package}. In a clone of tokenreel, run: "
            f'pip install ".[{extra}]"'
        ) from None
