"""One conversation, as different templates want it. Each takes only some of the usual forms."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from tokenreel.builder.inputs.examples import Message, text_of


def forms_of(messages: list[Message]) -> Iterator[list[Message]]:
    """As it was given, and then in each other form that it has."""
    yield messages
    seen = [messages]
    for content in (_same, _as_text, _as_parts, _as_null):
        for arguments in (_same, _as_object, _as_json):
            changed = [_with_arguments(content(message), arguments) for message in messages]
            if changed not in seen:
                seen.append(changed)
                yield changed


def functions_of(message: Message) -> list[dict[str, Any]]:
    return [call.get("function", call) for call in message.get("tool_calls", ())]


def _same(value: Any) -> Any:
    return value


def _as_text(message: Message) -> Message:
    return message | {"content": text_of(message)}


def _as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": text_of(message)}]}


def _as_null(message: Message) -> Message:
    return message | {"content": text_of(message) or None}


def _as_object(arguments: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return json.loads(arguments or "{}")
    return arguments


def _as_json(arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False, default=str)


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": converted(call["function"])}
        return call | {"arguments": convert(call["arguments"])}

    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": list(map(converted, message["tool_calls"]))}
