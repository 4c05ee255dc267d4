"""Finds a source's chat template: in the file that the recipe names, or with the tokenizer."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenreel.builder.access import Access
from tokenreel.builder.encode.tokenizer_files import ReadFile
from tokenreel.builder.source_recipe import RESERVED_VARIABLES, SourceRecipe
from tokenreel.errors import NotFoundError, UsageError, require
from tokenreel.store.manifest import ChatTemplate
from tokenreel.wording import suggest

_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins
_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def no_template(tokenizer: str) -> str:
    return (
        f"the tokenizer {tokenizer} has no chat template, as is usual for a base model. Use the "
        "chat model's tokenizer, or name a file with --chat-template (in a recipe: chat.template)"
    )


def find_template(
    source: SourceRecipe,
    tokenizer: str,
    read: ReadFile,
    named: Mapping[str, str],
    base: Path,
    access: Access,
) -> ChatTemplate | None:
    """`named` has the dataset's own bos_token and eos_token, for a tokenizer that does not say."""
    if source.tokens_key:
        return None
    config = {key: v for name in _CONFIGS for key, v in _config(read(name), name).items() if v}
    if path := source.options.template:
        texts = _from_file(base / os.path.expanduser(path), path, access)
    elif default := read(_FILES["default"]):
        files = {"default": default, "tool_use": read(_FILES["tool_use"])}
        texts = {name: _text(data, _FILES[name]) for name, data in files.items() if data}
    else:
        texts = _listed(config) or _listed(_config(read("chat_template.json"), tokenizer))
    if not texts:
        require(not source.always_rendered, f"{no_template(tokenizer)}.")
        return None
    template = ChatTemplate(texts, dict(named) | _tokens(config))
    if source.always_rendered or source.options.variables:
        _check(template, path or tokenizer, source, configured=bool(config))
    return template


def _check(template: ChatTemplate, where: str, source: SourceRecipe, configured: bool) -> None:
    import jinja2

    from tokenreel.builder.encode.template import load_template

    try:
        used = {name for text in template.texts.values() for name in load_template(text).variables}
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(
            f"the chat template of {where} is not valid Jinja at line {error.lineno}: "
            f"{error.message}"
        ) from None
    require("messages" in used, f"{where} is no chat template: it does not use `messages`.")
    if unknown := source.options.variables.keys() - used:
        raise UsageError(
            f"the chat template of {where} does not use the variable {min(unknown)!r}. "
            + suggest(min(unknown), used - RESERVED_VARIABLES)
        )
    given = template.tokens | source.options.variables
    for role in ("bos", "eos"):
        require(
            configured or f"{role}_token" not in used or f"{role}_token" in given,
            f"the chat template writes {role}_token, and no config of the tokenizer says what that "
            f"is. Name it with --{role} TOKEN, or in the `variables` of a recipe's `chat`.",
        )


def _from_file(path: Path, name: str, access: Access) -> dict[str, str]:
    try:
        data = Path(access.local(path, name)).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise NotFoundError(
            f"cannot read the chat template {name[:200]}: {reason}. Name a file."
        ) from None
    texts = (
        _listed(_config(data, name)) if path.suffix == ".json" else {"default": _text(data, name)}
    )
    require(texts, f"{name} has no `chat_template`. Name a Jinja file, or a config that has one.")
    return texts


def _listed(config: Mapping[str, Any]) -> dict[str, str]:
    """A config has one template, or a list of named ones."""
    given = config.get("chat_template")
    if isinstance(given, list):
        given = {one.get("name"): one.get("template") for one in given if isinstance(one, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    texts = {name: text for name in _FILES if isinstance(text := named.get(name), str)}
    return texts if "default" in texts else {}


def _tokens(config: Mapping[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    named = {**config, **(extra if isinstance(extra, dict) else {})}
    tokens = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {k: v for k, v in tokens.items() if k.endswith("_token") and isinstance(v, str)}


def _config(data: bytes | None, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(data or b"{}"))
    except (ValueError, TypeError):
        raise UsageError(f"{name} is not a valid JSON object. Fetch it again.") from None


def _text(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"the chat template {name} is not UTF-8. Save it as that.") from None
