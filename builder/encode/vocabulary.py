"""The tokenizer that a recipe names, and the ids of the special tokens that it uses."""

import functools
import importlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from tokenreel.builder.access import Access
from tokenreel.builder.encode.template_files import find_template
from tokenreel.builder.encode.tokenizer_files import (
    ReadFile,
    configured,
    files_of,
    naming,
    read_definition,
    with_configured_tokens,
)
from tokenreel.builder.recipe import Recipe
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.errors import UsageError, require
from tokenreel.store.files import read_checked
from tokenreel.store.manifest import Manifest, Masking, TokenizerInfo
from tokenreel.store.tokenizer import load_tokenizer
from tokenreel.store.writer import tokenizer_file
from tokenreel.wording import suggest

_MARKUP = re.compile(r"<.+>|\[.+\]")  # as control tokens look, whether or not they are declared


class Vocabulary(NamedTuple):
    """A tokenizer as found. A token is its text, or its id."""

    name: str
    definition: bytes
    eos: str | int | None
    bos: str | int | None
    automatic: tuple[str, ...] = ()  # those of "eos" and "bos" that its configs chose
    in_0_1: "Vocabulary | None" = None  # as release 0.1 found it, where that differs
    sentinels: tuple[str, ...] = ()
    cuts_text: bool = False  # parts of a text will be tokenized separately
    masks: dict[str, Masking] = {}


class Examined(NamedTuple):
    info: TokenizerInfo
    hidden: list[str]  # the special tokens that release 0.1 made from ordinary text


def find_vocabulary(recipe: Recipe, base: Path, access: Access) -> Vocabulary:
    read = files_of(recipe.tokenizer, base, access)
    vocabulary = read_vocabulary(recipe.tokenizer, recipe.eos, recipe.bos, read)
    return _for_sources(vocabulary, recipe, read, {}, base, access)


def stored_vocabulary(
    root: Path, manifest: Manifest, recipe: Recipe, base: Path, access: Access
) -> Vocabulary:
    """A dataset's own, with its chat templates. Only a new source's template needs the files."""
    info = manifest.tokenizer
    assert info.file
    given = {"eos": token_or_id(recipe.eos), "bos": token_or_id(recipe.bos)}
    automatic = tuple(role for role, token in given.items() if token == "auto")
    stored = Vocabulary(
        info.name, read_checked(root, info.file), info.eos_id, info.bos_id, automatic
    )
    numbered: dict[str, Any] = {role: n for role, n in given.items() if isinstance(n, int)}
    vocabulary = stored._replace(**numbered, in_0_1=stored)
    files = functools.cache(lambda: files_of(info.name, base, access))
    return _for_sources(vocabulary, recipe, lambda f: files()(f), manifest.masked, base, access)


def _for_sources(
    vocabulary: Vocabulary,
    recipe: Recipe,
    read: ReadFile,
    known: dict[str, Masking],
    base: Path,
    access: Access,
) -> Vocabulary:
    fims = [source.fim for source in recipe.sources.values() if source.fim]
    sentinels = {token for fim in fims for token in (fim.prefix, fim.middle, fim.suffix)}
    roles = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
    named = {role: token for role, token in roles.items() if isinstance(token, str)}

    def masking(name: str, source: SourceRecipe) -> Masking:
        if name in known:
            return known[name]
        template = find_template(source, recipe.tokenizer, read, named, base, access)
        return Masking(source.options.max_tokens, template)

    return vocabulary._replace(
        sentinels=tuple(sorted(sentinels)),
        cuts_text=any(fim.cut == "characters" for fim in fims),
        masks={name: masking(name, one) for name, one in recipe.sources.items() if one.masked},
    )


def read_vocabulary(name: str, eos: str | None, bos: str | None, read: ReadFile) -> Vocabulary:
    """`eos` and `bos` are as a user gives them: "auto", a token, or an id in digits."""
    definition = read_definition(name, read)
    given = {"eos": eos, "bos": bos}
    automatic = tuple(role for role, token in given.items() if token == "auto")
    found = {role: configured(role, name, read) for role in automatic}
    in_0_1 = Vocabulary(name, definition, found.get("eos", eos), found.get("bos", bos), automatic)
    vocabulary = in_0_1._replace(
        definition=with_configured_tokens(definition, name, read),
        eos=found.get("eos", token_or_id(eos)),
        bos=found.get("bos", token_or_id(bos)),
    )
    return vocabulary if vocabulary == in_0_1 else vocabulary._replace(in_0_1=in_0_1)


def token_or_id(given: str | None) -> str | int | None:
    return int(given) if given and re.fullmatch("[0-9]{1,18}", given) else given


def warm_up(vocabulary: Vocabulary) -> None:
    """Get a worker ready for its first unit."""
    importlib.import_module("tokenreel.builder.encode.unit")
    load_tokenizer(vocabulary.definition)


def examine(vocabulary: Vocabulary) -> Examined:
    """This runs in a worker, since only they load the tokenizer."""
    return Examined(describe(vocabulary), load_tokenizer(vocabulary.definition).hidden())


def describe(vocabulary: Vocabulary) -> TokenizerInfo:
    """Look the tokens up."""
    tokenizer = load_tokenizer(vocabulary.definition)
    ids = tokenizer.vocabulary()
    specials = {token: ids[token] for token in tokenizer.specials() if token in ids}

    def look_up(token: str | int | None, role: str) -> int | None:
        if isinstance(token, int):
            named = [text for text, number in ids.items() if number == token]
            require(named, f"the tokenizer {vocabulary.name} has no id {token} to use as {role}.")
            token = named[0]
        if token is None:
            return None
        if token not in ids:
            raise UsageError(
                f"the tokenizer {vocabulary.name} has no token {token!r} to use as {role}. "
                f"Name one of its special tokens. {suggest(token, specials)}"
            )
        if role.lower() in vocabulary.automatic and not (
            token in specials or _MARKUP.fullmatch(token)
        ):
            raise UsageError(
                f"a config of the tokenizer {vocabulary.name} gives {token!r} (id {ids[token]}) as "
                f"{role}. That is an ordinary token, so the config may be another tokenizer's. "
                f"{naming(role.lower())}"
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
