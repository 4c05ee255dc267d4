"""Inputs that are read by range and never stored: from the Hub, a bucket or a web server."""

import bisect
import contextlib
import fnmatch
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from tokenreel.builder.inputs import hub
from tokenreel.builder.inputs.records import Input
from tokenreel.errors import AccessError, InputError, NotFoundError, TokenreelError, UsageError
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.remote.bucket import Bucket, Listed
from tokenreel.store.remote.stores import split_url

# Stores limit requests, not bytes. Blocks start small for the sake of small token budgets.
_FIRST_BLOCK, _LARGEST_BLOCK = 2**18, 2**25
SMALL_RANGE = 2**23
_WILD = re.compile(r"[*?\[]")


def list_objects(url: str) -> Iterator[tuple[str, Listed]]:
    """The URL of each object that is at, under or matched by a URL, in the order of a folder."""
    if (web := url.startswith("http")) and "?" in url:
        raise UsageError(f"{url} has a query, which is not supported. Download the file first.")
    top, path = _split(url)
    bucket = Bucket(top)
    if web:
        found = bucket.find(path) if path and not path.endswith("/") else None
        objects = {url: found} if found else {}
    else:
        objects = {f"{top}/{key}": listed for key, listed in _at(bucket, path).items()}
    if not objects:
        hint = "A web URL must name one file." if web else "Check the path."
        raise NotFoundError(f"there is no input at {url}. {hint}")
    yield from sorted(objects.items(), key=lambda item: item[0].split("/"))


def _at(bucket: Bucket, path: str) -> dict[str, Listed]:
    """A store that allows only some keys or prefixes refuses others, and does not say "missing"."""
    is_key = bool(path) and not path.endswith("/")
    refusals = []
    if is_key and not re.search("[*?]", path):
        try:
            if found := bucket.find(path):
                return {path: found}
        except AccessError as refusal:
            refusals.append(refusal)
    objects = _without_markers(bucket, _matching(bucket, "", list(filter(None, path.split("/")))))
    if is_key and re.search("[*?]", path):
        with contextlib.suppress(AccessError):
            if found := objects.get(path) or (None if objects else bucket.find(path)):
                return {path: found}
    if refusals and not objects:
        raise refusals[0]
    return objects


def _matching(bucket: Bucket, folder: str, pattern: list[str]) -> dict[str, Listed]:
    """The objects that a pattern matches in a folder. No more is listed than it has to be."""
    fixed = list(itertools.takewhile(lambda part: not _WILD.search(part), pattern))
    folder = "/".join(filter(None, [folder, *fixed]))
    pattern = pattern[len(fixed) :]

    def matched(objects: dict[str, Listed]) -> dict[str, Listed]:
        parts = {key: key[len(folder) :].strip("/").split("/") for key in objects if key != folder}
        return {key: objects[key] for key in parts if _matches(parts[key], pattern)}

    prefix = _WILD.split(pattern[0])[0] if pattern else ""
    if not pattern or prefix or pattern[0] == "**" or pattern == ["*"]:
        return matched(bucket.list(folder, prefix))
    objects, folders = bucket.children(folder)
    found = matched(objects)
    inner = [f for f in folders if fnmatch.fnmatchcase(f.rpartition("/")[2], pattern[0])]
    for more in in_flight(lambda one: _inside(bucket, one, pattern[1:]), inner):
        found |= more
    return found


def _inside(bucket: Bucket, folder: str, pattern: list[str]) -> dict[str, Listed]:
    """The rest of a pattern may name one object."""
    if pattern and not any(map(_WILD.search, pattern)):
        key = "/".join([folder, *pattern])
        with contextlib.suppress(AccessError):
            if found := bucket.find(key):
                return {key: found}
    return _matching(bucket, folder, pattern)


def _without_markers(bucket: Bucket, objects: dict[str, Listed]) -> dict[str, Listed]:
    """Consoles and Hadoop mark a folder with an empty object, `a/` or `a_$folder$`."""
    empty = [key for key, listed in objects.items() if not listed.size]

    def is_marker(key: str) -> bool:
        return key.endswith("_$folder$") or key in folders or not bucket.find(key)

    folders = {key.rpartition("/")[0] for key in objects}
    markers = set(itertools.compress(empty, in_flight(is_marker, empty)))
    return {key: listed for key, listed in objects.items() if key not in markers}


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
        return Bucket(top, reached=True).read(path, start, stop, input.stamp)
    except TokenreelError as error:  # or a decompressor would take it for damage
        raise InputError(str(error)) from error


class RemoteFile(io.RawIOBase):
    """Reads ahead in blocks that double while reading goes forward."""

    def __init__(self, input: Input) -> None:
        self._input = input
        self._position = 0
        self.expect([range(input.size)])

    def expect(self, ranges: Sequence[range], together: int = 1) -> None:
        """Name the bytes that will be read, in rising order. Reading ahead stays within a range.

        Up to `together` ranges are read side by side, so each of those keeps its latest block.
        """
        self._ranges = ranges
        self._together = together
        self._blocks: list[tuple[int, bytes]] = []  # with their starts; the latest used is last

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._input.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._input.size:
            return 0
        start, block = self._block_with(self._position, len(buffer))
        self._blocks = [*self._blocks, (start, block)][-self._together :]
        data = memoryview(block)[self._position - start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _block_with(self, position: int, wanted: int) -> tuple[int, bytes]:
        """It is taken out of those that are kept, or else fetched in place of the one before it."""
        for index, (start, block) in enumerate(self._blocks):
            if start <= position < start + len(block):
                return self._blocks.pop(index)
        found = bisect.bisect(self._ranges, position, key=lambda one: one.start)
        within = self._ranges[max(found - 1, 0)]
        if position not in within:
            within = range(position, min(position + wanted, self._input.size))
        if self._together > 1 and len(within) <= SMALL_RANGE:  # it is read in any order
            return within.start, _fetch(self._input, within.start, within.stop)
        ahead = _FIRST_BLOCK
        for index, (start, block) in enumerate(self._blocks):
            if start in within and 0 <= position - start < 2 * len(block):
                ahead = max(ahead, min(2 * len(self._blocks.pop(index)[1]), _LARGEST_BLOCK))
                break
        stop = min(position + max(ahead, wanted), within.stop)
        return position, _fetch(self._input, position, stop)
