"""What the builder is asked to make. docs/recipes.md describes each key."""

import math
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import force_setattr, replace

from tokenreel.builder.source_recipe import Share, SourceRecipe, check_fields
from tokenreel.errors import UsageError, require
from tokenreel.parsing import parse_count, read_mapping
from tokenreel.store.fields import Field
from tokenreel.store.manifest import Split
from tokenreel.values import Value, check_name, convert, plain

StrPath = str | os.PathLike[str]

# Flags and arguments that stand for keys of a source's `chat`.
_CHAT_OPTIONS = {
    "chat_template": "template",
    "train_on": "train_on",
    "max_tokens": "max_tokens",
    "too_long": "too_long",
}
_NO_TOKENIZER = "give a --tokenizer: a Hub name, a folder, a tokenizer.json or `bytes`."


class HeldOut(Value, frozen=True, omit_defaults=True):
    fraction: Share = 0.0
    tokens: int | float | str | None = None

    def __post_init__(self) -> None:
        if self.tokens is not None:
            force_setattr(self, "tokens", parse_count(self.tokens))


class Recipe(Value, frozen=True, omit_defaults=True):
    tokenizer: str
    sources: Annotated[dict[str, SourceRecipe], msgspec.Meta(min_length=1)]
    eos: str | None = "auto"
    bos: str | None = None
    tokens: int | float | str | None = None
    validation: HeldOut | Share | None = None
    test: HeldOut | Share | None = None
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)] = 0
    unit_bytes: Annotated[int, msgspec.Meta(ge=256, le=2**30)] = 4 * 2**20
    on_error: Literal["fail", "skip"] = "fail"
    frozen: bool = False
    append: bool = False
    cuts: Literal[1, 2] = 2

    def __post_init__(self) -> None:
        for key in ("eos", "bos"):
            if getattr(self, key) == "none":
                force_setattr(self, key, None)
        for key in ("validation", "test"):
            given = getattr(self, key)
            held_out = HeldOut(given) if isinstance(given, float) else given
            force_setattr(self, key, None if held_out == HeldOut() else held_out)
        if self.tokens is not None:
            force_setattr(self, "tokens", parse_count(self.tokens))
        self._check()

    def _check(self) -> None:
        require(not (self.append and self.frozen), "a frozen recipe cannot `append`.")
        for name in self.sources:
            check_name(name, "source")
        columns = {field.name for source in self.sources.values() for field in source.named_fields}
        check_fields([Field(name, name) for name in sorted(columns)])
        unweighted = self.sources.keys() - self.weights.keys()
        if unweighted and (self.weights or (self.tokens and len(self.sources) > 1)):
            raise UsageError(
                f"source {min(unweighted)!r} has no weight. Weights, and a token budget shared "
                "among sources, need one on every source."
            )
        if self.held_out("validation").fraction + self.held_out("test").fraction >= 1:
            raise UsageError("the held-out fractions leave nothing to train on. Use 0.01 for 1%.")
        for split in ("validation", "test"):
            held_out = self.held_out(split)
            if held_out.tokens and not self.holders(split):
                raise UsageError(f"`{split}` has a cap but no documents. Give it a `fraction`.")

    @property
    def weights(self) -> dict[str, float]:
        return {name: source.weight for name, source in self.sources.items() if source.weight}

    def held_out(self, split: Split) -> HeldOut:
        return getattr(self, split, None) or HeldOut()

    def holders(self, split: Split) -> list[str]:
        """The sources that were asked to have a split."""
        by_hash = self.held_out(split).fraction
        return [name for name, source in self.sources.items() if by_hash or split in source.feeds]

    def total(self, split: Split) -> int | None:
        """The token budget of a split, over all sources."""
        tokens = self.tokens if split == "train" else self.held_out(split).tokens
        return None if tokens is None else int(tokens)

    def budgets(self) -> dict[str, dict[Split, int]]:
        """Each source's share of each budget, rounded up."""
        budgets: dict[str, dict[Split, int]] = {}
        for split in ("train", "validation", "test"):
            if total := self.total(split):
                weights = {n: Fraction(str(self.weights.get(n, 1))) for n in self.holders(split)}
                whole = sum(weights.values())
                for name, weight in weights.items():
                    budgets.setdefault(name, {})[split] = math.ceil(total * weight / whole)
        return budgets

    def canonical(self) -> dict[str, Any]:
        """What decides the dataset's content, without defaults. This is what is hashed."""
        sources = {name: replace(source, fields=()) for name, source in self.sources.items()}
        content = replace(
            self, sources=sources, on_error="fail", frozen=False, append=False, cuts=2
        )
        fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(content, order="sorted"))
        return fields


def make_recipe(fields: Mapping[str, Any], overrides: Mapping[str, Any], what: str) -> Recipe:
    """A checked recipe. An override that is a source's key applies to every source."""
    if overrides and fields.get("frozen"):
        raise UsageError(
            f"{what} is frozen, so nothing may override it, and this sets "
            f"{', '.join(sorted(overrides))}. Leave that out, or edit a copy of the recipe."
        )
    merged = dict(fields)
    chat = {key: overrides[name] for name, key in _CHAT_OPTIONS.items() if name in overrides}
    for key, value in overrides.items():
        sources = merged.get("sources")
        if key in SourceRecipe.__struct_fields__ and isinstance(sources, Mapping):
            merged["sources"] = {
                name: {**source, key: value} if isinstance(source, Mapping) else source
                for name, source in sources.items()
            }
        elif isinstance(merged.get(key), Mapping) and isinstance(value, float):
            merged[key] = {**merged[key], "fraction": value}  # keeps a held-out split's cap
        elif key not in _CHAT_OPTIONS:
            merged[key] = value
    if merged.get("append"):
        merged.setdefault("tokenizer", "")  # the dataset's own
    merged |= {role: str(merged[role]) for role in ("eos", "bos") if type(merged.get(role)) is int}
    recipe = convert(merged, Recipe, what)
    require(recipe.tokenizer or recipe.append, _NO_TOKENIZER)
    return _with_chat_options(recipe, chat, what) if chat else recipe


def _with_chat_options(recipe: Recipe, options: Mapping[str, Any], what: str) -> Recipe:
    """They apply to the sources that are not plain text."""
    names = [name for name, source in recipe.sources.items() if source.has_examples]
    require(names, f"{what}: `{min(options)}` needs --chat, --prompt-key or --tokens-key.")
    fields = plain(recipe)
    limits = {key: options[key] for key in ("max_tokens", "too_long") if key in options}
    for name in names:
        source = fields["sources"][name]
        only_ids = "tokens_key" in source and len(names) > 1  # which are not rendered
        if own := limits if only_ids else options:
            source["chat"] = source.get("chat", {}) | dict(own)
    return convert(fields, Recipe, what)


def load_recipe(
    inputs: StrPath | Sequence[StrPath],
    recipe: StrPath | Mapping[str, Any] | None,
    overrides: Mapping[str, Any],
) -> tuple[Recipe, Path]:
    """The recipe that a command or a call asks for, and the folder that its paths start from."""
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if bool(inputs) == (recipe is not None):
        raise UsageError("give either inputs and a --tokenizer, or a --recipe.")
    if recipe is None:
        require("tokenizer" in overrides or overrides.get("append"), _NO_TOKENIZER)
        return make_recipe(
            {"sources": {"default": {"inputs": inputs}}}, overrides, "build"
        ), Path.cwd()
    if isinstance(recipe, Mapping):
        return make_recipe(recipe, overrides, "the recipe"), Path.cwd()
    if os.path.exists(tokenizer := overrides.get("tokenizer", "")) and tokenizer != "bytes":
        overrides = {**overrides, "tokenizer": os.path.abspath(tokenizer)}  # it is not in the file
    if template := overrides.get("chat_template"):
        overrides = {**overrides, "chat_template": os.path.abspath(os.path.expanduser(template))}
    return make_recipe(read_mapping(recipe), overrides, str(recipe)), Path(recipe).absolute().parent
