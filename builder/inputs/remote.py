"""Inputs that are read by range and never stored: from the Hub, a bucket or a web server."""

import fnmatch
import io
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from tokenreel.builder.inputs import hub
from tokenreel.builder.inputs.records import Input
from tokenreel.errors import InputError, NotFoundError, TokenreelError, UsageError
from tokenreel.store.remote.bucket import Bucket, Listed, split_url

# Stores limit requests, not bytes. Blocks start small for the sake of small token budgets.
_FIRST_BLOCK, _LARGEST_BLOCK = 2**18, 2**25


def list_objects(url: str) -> Iterator[tuple[str, Listed]]:
    """The URL of each object that is at, under or matched by a URL, in the order of a folder."""
    if (web := url.startswith("http")) and "?" in url:
        raise UsageError(f"{url} has a query, which is not supported. Download the file first.")
    top, path = _split(url)
    if path and not path.endswith("/") and (found := Bucket(top).find(path)):
        yield url, found
        return
    fixed = re.split(r"/[^/]*[*?\[]", url)[0].rstrip("/")
    pattern, path = [part for part in url[len(fixed) :].split("/") if part], split_url(fixed)[1]
    objects = {} if web else Bucket(top).list(path)
    names = {key: key[len(path) :].strip("/").split("/") for key in objects}
    matches = sorted((parts, key) for key, parts in names.items() if _matches(parts, pattern))
    if not matches:
        hint = "A web URL must name one file." if web else "Check the path."
        raise NotFoundError(f"there is no input at {url}. {hint}")
    yield from ((f"{top}/{key}", objects[key]) for _, key in matches)


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As a glob does. What is under a matching folder matches too."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _split(url: str) -> tuple[str, str]:
    top, path = split_url(url)
    return top, unquote(path) if url.startswith("http") else path


def _fetch(input: Input, start: int, stop: int) -> bytes:
    if input.on_hub:
        return hub.fetch(input, start, stop)
    top, path = _split(input.path)
    try:
        return Bucket(top).read(path, start, stop, input.stamp)
    except TokenreelError as error:  # or a decompressor would take it for damage
        raise InputError(str(error)) from None


class RemoteFile(io.RawIOBase):
    """Reads ahead in blocks that double while reading goes forward, but never past `stop`."""

    def __init__(self, input: Input) -> None:
        self._input, self.stop = input, input.size
        self._position = self._block_start = 0
        self._block = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._input.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, held = self._position, len(self._block)
        if start >= self._input.size:
            return 0
        if not 0 <= start - self._block_start < held:
            onward = 0 <= start - self._block_start < 2 * held
            ahead = min(max(2 * held * onward, _FIRST_BLOCK), _LARGEST_BLOCK, self.stop - start)
            stop = min(start + max(ahead, len(buffer)), self._input.size)
            self._block_start, self._block = start, _fetch(self._input, start, stop)
        data = memoryview(self._block)[start - self._block_start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
