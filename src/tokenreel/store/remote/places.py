"""Where a copy of a dataset can be: in a bucket, or in a folder that is treated like one."""

import contextlib
import functools
import hashlib
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from tokenreel.errors import DataError, NotFoundError, Outage
from tokenreel.store.files import damaged, place_of, read_blocks, replacing, sync
from tokenreel.store.manifest import File
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.records import Head, check_name_of, encode_check, read_head, record_numbers
from tokenreel.store.remote.bucket import Bucket, Listed
from tokenreel.store.remote.stores import split_url

RECORD_OR_CHECK = re.compile(r"manifest/\d{10}\.(json|xxh3)")
_ATTEMPTS = 5


class Folder:
    """A local folder, with the methods of a bucket."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def list(self, folder: str = "") -> dict[str, Listed]:
        found = {}
        for path in (self.path / folder).rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    found[path.relative_to(self.path).as_posix()] = Listed(path.stat().st_size, "")
        return found

    def write(self, path: str, blocks: Callable[[], Iterable[bytes]], size: int) -> None:
        (self.path / path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path / path) as file:
            file.writelines(blocks())

    def create(self, path: str, data: bytes) -> bool:
        target, draft = self.path / path, f"record-{os.urandom(8).hex()}"
        target.parent.mkdir(parents=True, exist_ok=True)
        self.write(draft, lambda: [data], len(data))
        try:
            os.link(self.path / draft, target)
        except OSError:  # it is taken, or this is a mounted drive with no links
            if not target.exists():
                (self.path / draft).rename(target)
        (self.path / draft).unlink(missing_ok=True)
        sync(target.parent)
        return target.read_bytes() == data

    def delete(self, path: str) -> None:
        (self.path / path).unlink(missing_ok=True)


Place = Bucket | Folder


def open_place(where: str | os.PathLike[str], patience: float | None = None) -> Place:
    name = os.fspath(where)
    return Bucket(name, patience) if "://" in name else Folder(Path(name).expanduser().absolute())


def relative_url(url: str, path: str) -> str | None:
    """None if the path leads out of the bucket.

    >>> relative_url("s3://b/sets/good", "../web"), relative_url("s3://b/good", "../../web")
    ('s3://b/sets/web', None)
    """
    top, key = split_url(url)
    joined = posixpath.normpath(posixpath.join(key, path))
    return None if joined.partition("/")[0] == ".." else f"{top}/{joined}".removesuffix("/.")


def relative_place(place: Place, path: str) -> Place | None:
    if isinstance(place, Folder):
        return Folder(Path(os.path.realpath(place.path / path)))
    url = relative_url(place.url, path)
    return Bucket(url) if url else None


def checked_blocks(place: Place, file: File) -> Iterator[bytes]:
    """A file's content. This raises at the end, if the content was wrong."""
    if isinstance(place, Folder):
        blocks = read_blocks(place.path, file)
    else:
        blocks = place.blocks(file.path, file.size)
    read = hashlib.sha256()
    try:
        for block in blocks:
            read.update(block)
            yield block
    except NotFoundError:
        raise DataError(f"{place}/{file.path} is missing. Push the dataset again.") from None
    if read.hexdigest() != file.sha256:
        if isinstance(place, Folder):
            raise damaged(place_of(place.path, file)[0])
        raise DataError(
            f"{place}/{file.path} is damaged: its sha256 is wrong. Push a good copy with --force."
        )


def head_of(place: Place) -> Head | None:
    """The dataset that is there, if any."""
    if isinstance(place, Folder):
        return read_head(place.path) if record_numbers(place.path) else None
    with tempfile.TemporaryDirectory() as folder:
        try:
            return read_head(Path(folder)) if mirror_records(place, Path(folder), {}) else None
        except DataError as error:
            raise DataError(str(error).replace(folder, str(place))) from None


def list_records(place: Place) -> dict[str, Listed]:
    listing = place.list("manifest")
    return {path: at for path, at in listing.items() if RECORD_OR_CHECK.fullmatch(path)}


def mirror_records(bucket: Bucket, root: Path, known: Mapping[str, Listed]) -> dict[str, Listed]:
    """Copy a bucket's manifest records to a folder that has the `known` ones. Gives them all."""
    for _ in range(_ATTEMPTS):
        records = list_records(bucket)
        with contextlib.suppress(NotFoundError):  # a writer has just replaced one
            _mirror(bucket, Folder(root), records, known)
            return records
    raise Outage(f"the manifest of {bucket} keeps changing as it is read. Try again.")


def _mirror(
    bucket: Bucket, local: Folder, records: Mapping[str, Listed], known: Mapping[str, Listed]
) -> None:
    def held(path: str) -> bytes | None:
        return (local.path / path).read_bytes() if (local.path / path).exists() else None

    def fetched(path: str) -> bytes:
        return b"".join(bucket.blocks(path, records[path].size))

    def differing(record: str) -> dict[str, bytes]:
        """A record can be large, so its check says whether it is here already."""
        check_name = check_name_of(record)
        check = fetched(check_name) if check_name in records else None
        data = held(record)
        if data is None or encode_check(data) != check:
            data = fetched(record)
        changes = {} if data == held(record) else {record: data}
        if check is None:  # release 0.1 wrote none, but this copy may be damaged too
            check = encode_check(data)
        if changes or check != held(check_name):
            changes[check_name] = check
        return changes

    changed = [
        path
        for path in sorted(records)
        if path.endswith(".json")
        and any(records.get(one) != known.get(one) for one in (path, check_name_of(path)))
    ]
    for changes in in_flight(differing, changed):
        for path, data in changes.items():
            local.delete(check_name_of(path))  # or it would refuse a record that differs
            local.write(path, functools.partial(list, [data]), len(data))
    kept = {*records, *map(check_name_of, records)}
    for path in sorted(list_records(local).keys() - kept):
        local.delete(path)
