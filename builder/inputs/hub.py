"""The Hugging Face Hub: dataset files pinned to one commit, read by range and never stored."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, unquote

from tokenreel.builder.inputs.records import Input
from tokenreel.errors import InputError, NotFoundError, TokenreelError, UsageError
from tokenreel.extras import needs
from tokenreel.wording import suggest

T = TypeVar("T")

_REVISION = r"refs/(?:convert|pr|heads|tags)/[^/?]+|[^/?]+"
_URL = re.compile(rf"hf://datasets/([\w.-]+/[\w.-]+)(?:@({_REVISION}))?(?:/([^?]*))?(?:\?(.*))?")
_PINNED = re.compile(r"hf://datasets/([^@]+)@([^/]+)/(.+)")
_ATTEMPTS = 6


class HubInput(NamedTuple):
    repo: str
    revision: str
    path: str  # a file, folder or glob; without one, the dataset's card decides
    config: str | None
    split: str | None


def parse_url(url: str) -> HubInput:
    match = _URL.fullmatch(url)
    options = dict(parse_qsl(match[4] or "", keep_blank_values=True)) if match else {}
    if not match or options.keys() - {"config", "split"} or (options and match[3]):
        raise UsageError(
            f"cannot read {url}. A Hub input is hf://datasets/ORG/NAME[@REVISION], then either "
            "?config=CONFIG&split=SPLIT or /PATH."
        )
    revision = unquote(match[2] or "main")
    return HubInput(match[1], revision, match[3] or "", options.get("config"), options.get("split"))


def resolve_commit(wanted: HubInput) -> str:
    with _hub(f"the dataset {wanted.repo}@{wanted.revision}") as hub:
        describe = hub.HfApi().dataset_info
        return str(_retried(lambda: describe(wanted.repo, revision=wanted.revision)).sha)


class HubFiles(NamedTuple):
    files: list[tuple[str, int, str]]  # the path in the repository, size and hash, in reading order
    config: Any  # how `datasets` would read them, if it chose them


def list_files(wanted: HubInput, commit: str, split: str) -> HubFiles:
    with _hub(f"the dataset {wanted.repo}") as hub:
        return _retried(lambda: _list_files(hub.HfFileSystem(), wanted, commit, split))


def _list_files(files: Any, wanted: HubInput, commit: str, split: str) -> HubFiles:
    top = f"datasets/{wanted.repo}@{commit}/"
    config = None
    if not wanted.path:
        urls, config = _split_files(wanted, commit, wanted.split or split)
        infos = [files.info(url) for url in urls]
    else:
        find = files.glob if re.search(r"[*\[]", wanted.path) else files.find
        found = find(top + wanted.path.rstrip("/"), detail=True)
        infos = [info for _, info in sorted(found.items()) if info["type"] == "file"]
    listed = [(info["name"].removeprefix(top), info["size"], info["blob_id"]) for info in infos]
    return HubFiles(listed, config)


def _split_files(wanted: HubInput, commit: str, split: str) -> tuple[list[str], Any]:
    """`datasets` knows the Hub's rules for which files make up a config and a split."""
    with needs("hub"):
        import datasets
    try:
        url = f"hf://datasets/{wanted.repo}"  # a bare name would find a local folder first
        builder = datasets.load_dataset_builder(url, wanted.config, revision=commit)
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        if _status(error.__cause__) in (401, 403):
            raise
        reason = " ".join(str(error).partition("Example of")[0].split())
        raise UsageError(
            f"cannot choose the files of {wanted.repo}: {reason} "
            f"Add ?config=NAME to the input, or name files: hf://datasets/{wanted.repo}/PATH."
        ) from None
    splits = {str(name): urls for name, urls in builder.config.data_files.items()}
    if split not in splits:
        raise NotFoundError(
            f"{wanted.repo} has no split {split!r}; set one with ?split=. {suggest(split, splits)}"
        )
    return list(splits[split]), builder.config


def read_model_file(repo: str, revision: str | None, name: str) -> bytes | None:
    with _hub(f"the tokenizer {repo} (no local path has that name)") as hub:
        try:
            return Path(hub.hf_hub_download(repo, name, revision=revision)).read_bytes()
        except hub.errors.EntryNotFoundError as error:
            silent = isinstance(error, hub.errors.LocalEntryNotFoundError)
            if silent and _status(error.__cause__) != 404:
                raise  # the Hub did not answer, which is not to say that the file is absent
            return None


def fetch(input: Input, start: int, stop: int) -> bytes:
    match = _PINNED.fullmatch(input.path)
    assert match
    with _hub(input.name) as hub:
        url = hub.hf_hub_url(match[1], match[3], repo_type="dataset", revision=match[2])
        headers = hub.utils.build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        timeout = max(hub.constants.HF_HUB_DOWNLOAD_TIMEOUT, 60)

        def get() -> bytes:
            reply = hub.get_session().get(url, headers=headers, timeout=timeout)
            hub.utils.hf_raise_for_status(reply)
            if len(reply.content) != stop - start:
                raise ConnectionError(f"{len(reply.content)} of {stop - start} bytes came.")
            return bytes(reply.content)

        return _retried(get)


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _retried(call: Callable[[], T]) -> T:
    for attempt in range(_ATTEMPTS - 1):
        try:
            return call()
        except (TokenreelError, FileNotFoundError):
            raise
        except Exception as error:  # the HTTP library differs between versions of huggingface_hub
            status = _status(error) or 500
            if status < 500 and status not in (408, 429):
                raise
            time.sleep(4**attempt if status == 429 else 2**attempt / 4)  # limits last 5 minutes
    return call()


@contextlib.contextmanager
def _hub(what: str) -> Iterator[Any]:
    with needs("build"):
        import huggingface_hub
    try:
        yield huggingface_hub
    except TokenreelError:
        raise
    except Exception as error:
        status = _status(error) or _status(error.__cause__)
        if status in (401, 403, 404) or type(error) is FileNotFoundError:
            raise _refusal(what, status, bool(huggingface_hub.get_token())) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"cannot fetch {what} from the Hugging Face Hub: {reason} Check the network; the same "
            "command then carries on."
        ) from None


def _refusal(what: str, status: int | None, has_token: bool) -> NotFoundError:
    if status == 403 and has_token:
        return NotFoundError(
            f"{what} is gated, and your Hugging Face token has no access to it. Accept its terms "
            "on its page, and check that the token may read gated repositories."
        )
    fix = "check that your token (HF_TOKEN) may read it" if has_token else "set HF_TOKEN"
    return NotFoundError(
        f"{what} is not on the Hugging Face Hub, or not open to you. Check the name; if it is "
        f"private or gated, {fix}."
    )
