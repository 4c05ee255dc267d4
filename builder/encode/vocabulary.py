"""Finds a tokenizer's files, and the ids of the special tokens that a recipe uses."""

import functools
import importlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from tokenreel.builder.access import Access
from tokenreel.builder.encode.template_files import ReadFile, find_template
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import NotFoundError, UsageError
from tokenreel.store.manifest import Masking, TokenizerInfo
from tokenreel.store.tokenizer import BYTES_BOS, BYTES_EOS, bytes_definition, load_tokenizer
from tokenreel.store.writer import tokenizer_file
from tokenreel.wording import suggest

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?")


class Vocabulary(NamedTuple):
    """A tokenizer as found. A token is its text, or its id where a config gave only that."""

    name: str
    definition: bytes
    eos: str | int | None
    bos: str | int | None
    sentinels: tuple[str, ...] = ()
    cuts_text: bool = False  # parts of a text will be tokenized separately
    masks: dict[str, Masking] = {}


def find_vocabulary(recipe: Recipe, base: Path, access: Access) -> Vocabulary:
    fims = [source.fim for source in recipe.sources.values() if source.fim]
    sentinels = {token for fim in fims for token in (fim.prefix, fim.middle, fim.suffix)}
    vocabulary = read_vocabulary(recipe.tokenizer, recipe.eos, recipe.bos, base, access)
    read = functools.cache(_reader(recipe.tokenizer, base, access))
    roles = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
    named = {role: token for role, token in roles.items() if isinstance(token, str)}

    def masking(source: SourceRecipe) -> Masking:
        template = find_template(source, recipe.tokenizer, read, named, base, access)
        return Masking(source.options.max_tokens, template)

    return vocabulary._replace(
        sentinels=tuple(sorted(sentinels)),
        cuts_text=any(fim.cut == "characters" for fim in fims),
        masks={name: masking(source) for name, source in recipe.sources.items() if source.masked},
    )


def read_vocabulary(
    name: str, eos: str | int | None, bos: str | int | None, base: Path, access: Access
) -> Vocabulary:
    read = _reader(name, base, access)
    definition = read("tokenizer.json")
    if definition is None:
        raise NotFoundError(
            f"there is no tokenizer.json in {name}. Check the name; if it has only older files, "
            "make one with transformers: AutoTokenizer.from_pretrained(NAME).save_pretrained(DIR)."
        )
    eos, bos = (
        _configured(role, name, read) if token == "auto" else token
        for role, token in (("eos", eos), ("bos", bos))
    )
    return Vocabulary(name, definition, eos, bos)


def warm_up(vocabulary: Vocabulary) -> None:
    """Get a worker ready for its first unit."""
    importlib.import_module("tokenreel.builder.encode.unit")
    load_tokenizer(vocabulary.definition)


def describe(vocabulary: Vocabulary) -> TokenizerInfo:
    """Look the tokens up. This runs in a worker, since only they load the tokenizer."""
    tokenizer = load_tokenizer(vocabulary.definition)
    ids = tokenizer.vocabulary()
    specials = {token: ids[token] for token in tokenizer.specials() if token in ids}

    def look_up(token: str | int | None, role: str) -> int | None:
        if isinstance(token, int):
            token = next((text for text, number in ids.items() if number == token), f"id {token}")
        if token is None:
            return None
        if token not in ids:
            raise UsageError(
                f"the tokenizer {vocabulary.name} has no token {token!r} to use as {role}. "
                f"Name one of its special tokens. {suggest(token, specials)}"
            )
        specials[token] = ids[token]
        return ids[token]

    for sentinel in vocabulary.sentinels:
        if look_up(sentinel, "a FIM sentinel") == look_up(vocabulary.eos, "EOS"):
            raise UsageError(f"{sentinel!r} is the EOS, so it cannot be a FIM sentinel too.")
    if vocabulary.cuts_text:
        whole, *parts = (
            ids.tolist() for ids in tokenizer.encode(["middle part", "mid", "dle ", "part"])
        )
        if tokenizer.decode([token for part in parts for token in part]) != tokenizer.decode(whole):
            raise UsageError(
                f"the tokenizer {vocabulary.name} adds or drops spaces at the edges of a text, so "
                "cutting at characters would alter documents. Set `cut: tokens` in `fim`."
            )
    return TokenizerInfo(
        name=vocabulary.name,
        file=tokenizer_file(vocabulary.definition),
        library=tokenizer.library,
        vocab_size=max(ids.values(), default=0) + 1,
        eos_id=look_up(vocabulary.eos, "EOS"),
        bos_id=look_up(vocabulary.bos, "BOS"),
        special_ids=specials,
    )


def _reader(name: str, base: Path, access: Access) -> ReadFile:
    if name == "bytes":
        config = json.dumps({"eos_token": BYTES_EOS, "bos_token": BYTES_BOS}).encode()
        return {"tokenizer.json": bytes_definition(), "tokenizer_config.json": config}.get
    path = base / os.path.expanduser(name)
    hub = None if name.endswith(".json") else _HUB_NAME.fullmatch(name)
    if hub and not (access.allows(path) and path.exists()):
        from tokenreel.builder.inputs.hub import read_model_file

        access.remote(f"hf://{hub[1]}")
        return lambda file: read_model_file(hub[1], hub[2], file)
    access.local(path, name)
    if not path.exists():
        raise NotFoundError(
            f"there is no tokenizer at {path}. Give a tokenizer.json, a folder that holds one, "
            "a Hub name, or `bytes`."
        )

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


def _configured(role: str, name: str, read: ReadFile) -> str | int:
    """The token that the tokenizer's own configs name. Anything unclear is an error."""
    fix = f"Name it with --{role} TOKEN (`{role}:` in a recipe), or use --{role} none."
    for file, key in (
        ("tokenizer_config.json", f"{role}_token"),
        ("special_tokens_map.json", f"{role}_token"),
        ("config.json", f"{role}_token_id"),
    ):
        try:
            token: Any = json.loads(read(file) or b"{}").get(key)
        except (ValueError, AttributeError):
            raise UsageError(f"{file} of the tokenizer {name} is not valid JSON. {fix}") from None
        if isinstance(token, list) and len(token) == 1:
            [token] = token
        if isinstance(token, dict):
            token = token.get("content")
        if isinstance(token, str | int):
            return token
        if token is not None:
            raise UsageError(f"{file} of the tokenizer {name} gives {key} as {token}. {fix}")
    raise UsageError(f"no config of the tokenizer {name} says which token is {role.upper()}. {fix}")
