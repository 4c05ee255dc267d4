"""Brings conversations, however they were saved, to the form that chat templates take."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from tokenreel.builder.inputs.examples import (
    Conversation,
    Example,
    Malformed,
    Message,
    Pair,
    parsed,
    text_of,
)
from tokenreel.builder.source_recipe import RESERVED_VARIABLES

OPTIONAL_KEYS = ("system", "tools", "chat_template_kwargs")  # of a record
TRAIN = "train"  # a message that opts out of the loss has this key, set to false

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{role: role for role in ("ipython", "environment", "function")},  # some templates' own
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_OPT_OUTS = {"weight": 0, "train": False, "training": False, "loss": False, "masked": True}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_SAVED_AS_TEXT = re.compile(r"""\s*\[\s*\{.*["'](role|from)["']: *["'](user|human)["']""", re.S)


def whole_conversation(record: Mapping[str, Any], key: str, value: Any) -> Example:
    return _example(record, _messages(value, key), 0)


def prompt_and_completion(
    record: Mapping[str, Any], given: Mapping[str, Any], always_rendered: bool
) -> Example:
    """`given` has the two, by their keys."""
    prompt, completion = given.values()
    # A completion may be any text, JSON too, unless its prompt is a list that was saved as text.
    as_text = isinstance(prompt, str) and bool(_SAVED_AS_TEXT.match(prompt))
    plain = [isinstance(value, str) and not as_text for value in given.values()]
    if all(plain) and not always_rendered:
        unused = ("system_dropped",) if _or_none(record.get("system")) else ()
        return Example.of(Pair(prompt, completion))._replace(remarks=unused)
    if as_text and isinstance(completion, str) and not completion.lstrip().startswith("["):
        plain[1] = True
    before, after = (
        [{"role": role, "content": value}] if is_plain else _messages(value, key)
        for role, is_plain, (key, value) in zip(
            ("user", "assistant"), plain, given.items(), strict=True
        )
    )
    if before and after and before[-1]["role"] == after[0]["role"] == "assistant":
        raise Malformed("the completion goes on with the prompt's last answer; join the two")
    return _example(record, before + after, len(before))


def _example(record: Mapping[str, Any], messages: list[Message], prompt_messages: int) -> Example:
    system, tools, variables = (_or_none(record.get(key)) for key in OPTIONAL_KEYS)
    if system is not None and messages:
        if not isinstance(system, str):
            raise Malformed("'system' is not text")
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
            prompt_messages += 1
        elif text_of(messages[0]) != system:
            raise Malformed("'system' differs from its first message, which is a system one too")
    variables = parsed(variables, "'chat_template_kwargs'") or {}
    if not isinstance(variables, dict) or not RESERVED_VARIABLES.isdisjoint(variables):
        raise Malformed("'chat_template_kwargs' is not an object of the template's own variables")
    tools = _objects(tools, "'tools'") if tools else None
    return Example.of(Conversation(messages, tools or None, _present(variables), prompt_messages))


def _messages(value: Any, key: str) -> list[Message]:
    messages = []
    for number, message in enumerate(_objects(value, repr(key)), 1):
        try:
            messages.append(_message(_present(message)))
        except Malformed as error:
            raise Malformed(f"in message {number} of {key!r}, {error}") from None
    return messages


def _message(message: Message) -> Message:
    for theirs, ours in (("from", "role"), ("value", "content")):  # ShareGPT's
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    role = message.get("role")
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise Malformed(f"the role is {role!r}, not system, developer, user, assistant or tool")
    message["role"] = _ROLES[role.lower()]
    if len(message) == 2 and type(message.get("content")) is str and role != "function_call":
        return message  # the usual case

    if role == "function_call":
        message["function_call"] = parsed(message.pop("content", None), "the call")
    if call := message.pop("function_call", None):  # OpenAI's older form
        functions = call if isinstance(call, list) else [call]
        message["tool_calls"] = [{"type": "function", "function": one} for one in functions]
    if calls := _objects(message.pop("tool_calls", None) or [], "'tool_calls'"):
        message["tool_calls"] = list(map(_call, calls))
    if "content" in message:
        message["content"] = _content(message["content"], message["role"])
    if "content" not in message and message["role"] != "assistant":
        raise Malformed("there is no content")
    if name := next((key for key in _REASONING if key in message), None):  # templates differ
        message = {"thinking": message[name], **message, "reasoning_content": message[name]}
    for key in _OPT_OUTS.keys() & message.keys():
        if message[key] not in (0, 1):
            raise Malformed(f"{key!r} is {message[key]!r}, and a mask takes only 0 or 1")
    if any(message.get(key) == value for key, value in _OPT_OUTS.items()):
        message[TRAIN] = False
    return message


def _call(call: dict[str, Any]) -> dict[str, Any]:
    call = _present(call)
    if isinstance(call.get("function"), dict):
        call["function"] = _present(call["function"])
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed("a tool call has no name")
    if not isinstance(function.setdefault("arguments", {}), dict | str):
        raise Malformed("the arguments of a tool call are neither an object nor JSON text")
    return call


def _content(content: Any, role: str) -> Any:
    """Text, or a list of text parts. A tool's reply may also be an object."""
    if isinstance(content, str) or (role == "tool" and isinstance(content, dict)):
        return content
    if not isinstance(content, list) or not all(
        isinstance(p, dict) and "type" in p for p in content
    ):
        if role == "tool":
            return json.dumps(content, ensure_ascii=False, default=str)
        raise Malformed("the content is neither text nor a list of parts")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise Malformed(f"a part of the type {part.get('type')!r} is not text")
    return list(map(_present, content))


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    items = parsed(value, what)
    if isinstance(items, list):
        items = [parsed(item, f"an item of {what}") for item in items]
        if all(isinstance(item, dict) for item in items):
            return items
    raise Malformed(f"{what} is {reprlib.repr(items)}, not a list of objects")


def _present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without nulls, which a template would print as None."""
    return {key: value for key, value in fields.items() if value is not None}


def _or_none(value: Any) -> Any:
    """What tables have for nothing: an empty text, or pandas' NaN."""
    return None if value == "" or value != value else value
