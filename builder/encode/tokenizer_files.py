"""Finds a tokenizer's files, and reads what its configs add to its tokenizer.json."""

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tokenreel.builder.access import Access
from tokenreel.builder.inputs.signatures import identify_tokenizer
from tokenreel.errors import NotFoundError, UsageError
from tokenreel.store.tokenizer import BYTES_BOS, BYTES_EOS, bytes_definition

ReadFile = Callable[[str], bytes | None]  # gives one of a tokenizer's files, if it has that

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?")
_OLDER_FILES = ("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def files_of(name: str, base: Path, access: Access) -> ReadFile:
    if name == "bytes":
        config = json.dumps({"eos_token": BYTES_EOS, "bos_token": BYTES_BOS}).encode()
        return {"tokenizer.json": bytes_definition(), "tokenizer_config.json": config}.get
    path = base / os.path.expanduser(name)
    hub = None if name.endswith(".json") else _HUB_NAME.fullmatch(name)
    if hub and not (access.allows(path) and _is_local(name, path)):
        from tokenreel.builder.inputs.hub import read_model_file

        access.remote(f"hf://{hub[1]}")
        return functools.cache(lambda file: read_model_file(hub[1], hub[2], file))
    access.local(path, name)
    if not path.exists():
        raise NotFoundError(
            f"there is no tokenizer at {path}. Give a tokenizer.json, a folder that holds one, "
            "a Hub name, or `bytes`."
        )

    @functools.cache
    def read(file: str) -> bytes | None:
        if path.is_dir():
            found = path / file
        elif file == "tokenizer.json":
            found = path
        elif path.name == "tokenizer.json":
            found = path.with_name(file)
        else:  # configs beside a file of another name may well be another tokenizer's
            return None
        try:
            return Path(access.local(found, f"{name}: {file}")).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise NotFoundError(f"cannot read {found}: {error.strerror}.") from None

    return read


def _is_local(name: str, path: Path) -> bool:
    """A folder that is named after a model, such as for its outputs, does not hide the model."""
    if "/" not in name or not path.is_dir():
        return path.exists()
    return any((path / file).exists() for file in ("tokenizer.json", *_OLDER_FILES))


def read_definition(name: str, read: ReadFile) -> bytes:
    """The tokenizer.json."""
    definition = read("tokenizer.json")
    if definition is None:
        for file in _OLDER_FILES:
            if what := identify_tokenizer(read(file) or b""):
                raise NotFoundError(f"there is no tokenizer.json in {name}, and {file} is {what}.")
        raise NotFoundError(
            f"there is no tokenizer.json in {name}. Check the name; if it has only older files, "
            "make one with transformers: AutoTokenizer.from_pretrained(NAME).save_pretrained(DIR)."
        )
    try:
        _fields(_fields(definition)["model"])
    except (msgspec.DecodeError, UnicodeDecodeError, KeyError):
        what = identify_tokenizer(definition) or (
            "not a tokenizer.json, or is cut. Give one, a folder that holds one, or a Hub name"
        )
        raise UsageError(f"cannot load this tokenizer: {name} is {what}.") from None
    return definition


def with_configured_tokens(definition: bytes, name: str, read: ReadFile) -> bytes:
    """With the added tokens that only tokenizer_config.json lists, as transformers has them."""
    fields = _fields(definition)
    try:
        added = msgspec.json.decode(fields.get("added_tokens", b"[]")) or []
        known = {token["content"] for token in added}
        listed = _config("tokenizer_config.json", name, read).get("added_tokens_decoder") or {}
        more = [
            {"id": int(number), "content": token["content"]}
            | {flag: bool(token.get(flag)) for flag in _FLAGS}
            for number, token in listed.items()
            if token["content"] not in known
        ]
    except UsageError:
        raise
    except (TypeError, KeyError, ValueError, AttributeError):
        raise UsageError(
            f"the added tokens of the tokenizer {name} are malformed. Fetch its files again."
        ) from None
    if not more:
        return definition
    more.sort(key=lambda token: token["id"])
    return msgspec.json.encode({**fields, "added_tokens": added + more})


def configured(role: str, name: str, read: ReadFile) -> str | int:
    """The EOS or BOS that the tokenizer's own configs name. Anything unclear is an error."""
    fix = naming(role)
    for file, key in (
        ("tokenizer_config.json", f"{role}_token"),
        ("special_tokens_map.json", f"{role}_token"),
        ("config.json", f"{role}_token_id"),
    ):
        token = _config(file, name, read).get(key)
        if isinstance(token, list) and len(token) == 1:
            [token] = token
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str | int):
            return token
        if token is not None:
            raise UsageError(f"{file} of the tokenizer {name} gives {key} as {token}. {fix}")
    raise UsageError(f"no config of the tokenizer {name} says which token is {role.upper()}. {fix}")


def naming(role: str) -> str:
    return f"Name it with --{role} TOKEN (`{role}:` in a recipe), or use --{role} none."


def _config(file: str, name: str, read: ReadFile) -> dict[str, Any]:
    data = read(file) or b"{}"
    try:
        return dict(json.loads(data))
    except (ValueError, TypeError):
        raise UsageError(
            f"{file} of the tokenizer {name} is not valid JSON. Mend it, or fetch it again."
        ) from None
