"""What a template leaves out. One that meets what it does not know may well raise no error."""

import json
from collections.abc import Sequence
from typing import Any

from tokenreel.builder.encode.forms import functions_of
from tokenreel.builder.encode.spans import Render
from tokenreel.builder.encode.template import Rendering
from tokenreel.builder.inputs.examples import Conversation, Malformed, Message, text_of

_LEAST_TELLING = 24  # characters of a text that would not be elsewhere in a rendering by chance


def check_complete(rendering: Rendering, messages: Sequence[Message], render: Render) -> None:
    """Refuse a rendering that lacks a message's text or a tool call.

    Templates may quote a text, or cut reasoning from it. So what is not plainly there is given a
    label, and the conversation is rendered again to see whether the labels come through.
    """
    labels: dict[str, str] = {}  # what each stands for

    def label(what: str) -> str:
        labels[text := f"Label{len(labels)}Z7Q"] = what
        return text

    def labelled(message: Message, number: int, own: str) -> Message:
        text = text_of(message).strip()
        written = own or (rendering.text if len(text) >= _LEAST_TELLING else "")
        _check_not_garbled(message, number, own or rendering.text)
        if text not in written:
            message = _appended(message, label(f"the text of message {number}"))
        if isinstance(calls := message.get("function_calls"), str):  # OLMo 3's form
            message = message | {
                "function_calls": calls + label(f"a tool call of message {number}")
            }
        if "tool_calls" in message:
            calls = [
                _renamed(c, label(f"a tool call of message {number}"))
                for c in message["tool_calls"]
            ]
            message = message | {"tool_calls": calls}
        return message

    probe = [labelled(m, i + 1, rendering.written_for(i)) for i, m in enumerate(messages)]
    probed = render(probe, False).text if labels else ""
    for text, what in labels.items():
        if text not in probed:
            raise Malformed(f"the chat template leaves out {what}")


def dropped(rendering: Rendering, conversation: Conversation, last_trained: int) -> list[str]:
    """The report's counts for what a template may leave out by design."""
    remarks = []
    message = conversation.messages[last_trained]
    thought, closed, _ = text_of(message).partition("</think>")
    reasoning = message.get("reasoning_content") or (thought.removeprefix("<think>") * bool(closed))
    if isinstance(reasoning, str) and reasoning.strip() not in rendering.text:
        remarks.append("reasoning_dropped")
    for tool in (conversation.tools or ())[:1]:
        function = tool.get("function", tool)
        if isinstance(function, dict) and str(function.get("name", "")) not in rendering.text:
            remarks.append("tools_dropped")
    return remarks


def _check_not_garbled(message: Message, number: int, written: str) -> None:
    content = message.get("content")
    if content and not isinstance(content, str) and repr(content) in written:
        raise Malformed(f"the chat template prints the content of message {number} as Python")
    for function in functions_of(message):
        arguments = function["arguments"]
        if isinstance(arguments, str) and json.dumps(arguments, ensure_ascii=False) in written:
            raise Malformed(f"the arguments of a tool call in message {number} are not JSON")


def _appended(message: Message, label: str) -> Message:
    content = message["content"]
    if isinstance(content, list):
        return message | {
            "content": [*content[:-1], content[-1] | {"text": content[-1]["text"] + label}]
        }
    return message | {
        "content": content + label if isinstance(content, str) else content | {label: 0}
    }


def _renamed(call: dict[str, Any], label: str) -> dict[str, Any]:
    if "function" in call:
        return call | {"function": _renamed(call["function"], label)}
    return call | {"name": call["name"] + label}
