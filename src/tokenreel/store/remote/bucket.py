"""Objects under a URL. Credentials and endpoints come from each store's usual variables."""

import contextlib
import datetime
import functools
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

from tokenreel.errors import (
    AccessError,
    NotFoundError,
    TokenreelError,
    UnavailableError,
    UsageError,
)
from tokenreel.extras import needs

_BLOCK = 2**24
_ATTEMPTS = 4  # for a body that breaks off; the library retries failed requests itself
_SCHEMES = ("s3", "s3a", "gs", "az", "adl", "azure", "abfs", "abfss", "http", "https")


class Listed(NamedTuple):
    """What a listing says of an object."""

    size: int
    stamp: str  # changes when the content does


class Bucket:
    """The objects under one URL."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        if self.url.partition("://")[0] not in _SCHEMES:
            raise UsageError(f"cannot use {url}. Give a path, or an s3, gs, az or https URL.")

    def __str__(self) -> str:
        return self.url

    def list(self, folder: str = "") -> dict[str, Listed]:
        """Every object under a folder, by its path from this URL."""
        with self._calling(folder) as store:
            pages = store.list(folder or None, chunk_size=1000)
            return {meta["path"]: _listed(meta) for page in pages for meta in page}

    def folders(self) -> Iterable[str]:
        with self._calling("") as store:
            return [name.rstrip("/") for name in store.list_with_delimiter()["common_prefixes"]]

    def find(self, path: str) -> Listed | None:
        with contextlib.suppress(NotFoundError), self._calling(path) as store:
            return _listed(store.head(path))
        return None

    def read(self, path: str, start: int, stop: int, stamp: str | None = None) -> bytes:
        """With `stamp`, an object that has changed is refused."""
        options: dict[str, Any] = {"range": (start, stop)}
        for attempt in range(_ATTEMPTS):
            began = False
            try:
                with self._calling(path) as store:
                    reply, began = store.get(path, options=options), True
                    if stamp and _listed(reply.meta).stamp != stamp:
                        raise NotFoundError(f"{self.url}/{path} was replaced while being read.")
                    return bytes(reply.bytes())
            except UnavailableError:
                if not began or attempt + 1 == _ATTEMPTS:
                    raise
                time.sleep(2**attempt / 10)
        raise AssertionError

    def blocks(self, path: str, size: int) -> Iterator[bytes]:
        return (self.read(path, at, min(at + _BLOCK, size)) for at in range(0, size, _BLOCK))

    def write(self, path: str, blocks: Iterable[bytes], size: int) -> None:
        """The object appears whole, or, if `blocks` raises, not at all."""
        raised: list[Exception] = []

        def watched() -> Iterator[bytes]:
            try:
                yield from blocks
            except Exception as error:
                raised.append(error)
                raise

        try:
            with self._calling(path) as store:
                if size <= _BLOCK:
                    store.put(path, b"".join(watched()), use_multipart=False)
                else:
                    store.put(path, watched(), chunk_size=_BLOCK, max_concurrency=2)
        except TokenreelError as error:
            raise (raised or [error])[0] from None

    def create(self, path: str, data: bytes) -> bool:
        """Write a small object unless there is one. Gives whether it now has this content."""
        with contextlib.suppress(FileExistsError), self._calling(path) as store:
            store.put(path, data, mode="create")
            return True
        found = self.find(path)  # the first attempt may have landed, with its reply lost
        return found is not None and self.read(path, 0, found.size) == data

    def delete(self, path: str) -> None:
        with contextlib.suppress(NotFoundError), self._calling(path) as store:
            store.delete(path)

    @contextlib.contextmanager
    def _calling(self, path: str) -> Iterator[Any]:
        with needs("cloud"):
            from obstore import exceptions
        what = f"{self.url}/{path}".rstrip("/")
        try:
            yield _store(self.url, os.getpid())
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise FileExistsError(what) from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            said = " ".join(str(error).partition("Debug source")[0].split())
            if isinstance(error, FileNotFoundError) or "NoSuchBucket" in said:
                raise NotFoundError(f"there is no {what}. Check the bucket and the path.") from None
            if "empty path segment" in said:
                raise UsageError(f"a name at or under {what} has // in it. Rename it.") from None
            denied = exceptions.PermissionDeniedError, exceptions.UnauthenticatedError
            if isinstance(error, denied) or re.search(r"\b40[13] (Forbidden|Unauth)", said):
                raise AccessError(
                    f"the store refused access to {what}. Check the credentials, such as "
                    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
                ) from None
            raise UnavailableError(
                f"cannot reach {what}: {said[:300]}. Check the network, the credentials, and "
                "AWS_ENDPOINT_URL and AWS_REGION; the same command then carries on."
            ) from None


@functools.lru_cache(maxsize=64)
def _store(url: str, process: int) -> Any:
    from obstore import store

    options: Any = {"allow_http": True}  # only if the URL or the endpoint asks for it
    retries: Any = {"max_retries": 8, "retry_timeout": datetime.timedelta(seconds=60)}
    top, path = split_url(url)
    return store.from_url(
        f"{top}/{quote(path)}", client_options=options | {"timeout": "300s"}, retry_config=retries
    )


def split_url(url: str) -> tuple[str, str]:
    """The bucket or host, and the path in it."""
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}", path


def _listed(meta: Any) -> Listed:
    return Listed(meta["size"], (meta["e_tag"] or "").strip('"') or str(meta["last_modified"]))
