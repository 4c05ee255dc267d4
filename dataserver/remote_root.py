"""The datasets in a bucket that a server offers."""

import logging

from tokenreel.errors import NotFoundError, UsageError
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.ranges.policy import FilePolicy
from tokenreel.store.remote.bucket import HASTY, Bucket
from tokenreel.store.remote.cache import Cache
from tokenreel.store.remote.dataset import RemoteDataset
from tokenreel.values import NAME, check_name
from tokenreel.wire.logs import event
from tokenreel.wording import suggest


class RemoteRoot:
    """A URL that is itself a dataset is offered under its last name."""

    policy = FilePolicy()
    reading_threads = 64  # each waits a round trip for its rows

    def __init__(self, url: str, cache: Cache) -> None:
        self._url = Bucket(url).url
        self._top, self._only = url.rstrip("/"), ""
        if Bucket(url).list("manifest"):  # also shows at once whether the bucket can be read
            self._top, _, self._only = self._top.rpartition("/")
            check_name(self._only, "dataset")
        elif not self._folders():
            event("no datasets yet", logging.WARNING, root=url)
        cache.folder.mkdir(parents=True, exist_ok=True)
        self._cache = cache
        self._datasets: dict[str, RemoteDataset] = {}

    def names(self) -> list[str]:
        names = [self._only] if self._only else sorted(filter(NAME.fullmatch, self._folders()))
        return [
            name for name, found in zip(names, in_flight(self._find, names), strict=True) if found
        ]

    def locate(self, name: str) -> RemoteDataset:
        if not name:
            raise UsageError(f"the request names no dataset. {suggest('', self.names())}")
        check_name(name, "dataset")
        if self._only not in ("", name) or not (dataset := self._find(name)):
            raise NotFoundError(
                f"this server has no dataset {name!r}. {suggest(name, self.names())}"
            )
        return dataset

    def _folders(self) -> tuple[str, ...]:
        return Bucket(self._top, HASTY).children()[1]

    def _find(self, name: str) -> RemoteDataset | None:
        if not (dataset := self._datasets.get(name)):
            new = RemoteDataset(f"{self._top}/{name}", self._cache, within=self._url)
            dataset = self._datasets.setdefault(name, new)
        if dataset.exists():
            return dataset
        self._datasets.pop(name, None)
        return None
