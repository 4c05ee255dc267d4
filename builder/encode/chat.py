"""Encodes a conversation: the ids that its template gives, and which of them are trained."""

from collections.abc import Sequence

import numpy as np

from tokenreel.arrays import Bools
from tokenreel.builder.encode.encoded import Document
from tokenreel.builder.encode.forms import forms_of
from tokenreel.builder.encode.omissions import check_complete, dropped
from tokenreel.builder.encode.spans import Turns, tagged_spans
from tokenreel.builder.encode.specials import Span, Specials
from tokenreel.builder.encode.template import Rendering, clock, load_template
from tokenreel.builder.inputs.conversations import TRAIN
from tokenreel.builder.inputs.examples import Conversation, Malformed, Message, text_of
from tokenreel.builder.source_recipe import SourceRecipe
from tokenreel.store.manifest import ChatTemplate


class ChatEncoder:
    def __init__(self, source: SourceRecipe, template: ChatTemplate, specials: Specials) -> None:
        self._options = source.options
        self._parses = source.parse_special_tokens
        self._specials = specials
        self._texts = template.texts
        defaults = {"tools": None, "documents": None, **clock(source.options.date)}
        self._variables = defaults | template.tokens | source.options.variables

    def encode(self, conversation: Conversation) -> Document | None:
        """None if it has nothing to train on."""
        if not (trained := self._trained_messages(conversation)):
            return None
        faults = []
        for messages in forms_of(conversation.messages):
            try:
                return self._encode(conversation._replace(messages=messages), trained)
            except Malformed as fault:
                faults.append(fault)
        raise faults[0]

    def _trained_messages(self, conversation: Conversation) -> list[int]:
        messages = conversation.messages
        train_on = self._options.train_on
        if train_on == "all":
            return [i for i, message in enumerate(messages) if _opts_in(message)]
        asked = range(conversation.prompt_messages, len(messages))
        answers = [i for i in asked if messages[i]["role"] == "assistant"]
        chosen = answers[-1:] if train_on == "last" else answers
        return [i for i in chosen if _opts_in(messages[i]) and _says_something(messages[i])]

    def _encode(self, conversation: Conversation, trained: list[int]) -> Document:
        conversation, typed = self._escaped(conversation)
        messages, tools, own_variables, _ = conversation
        name = "tool_use" if tools and "tool_use" in self._texts else "default"
        template = load_template(self._texts[name])
        variables = self._variables | own_variables | ({"tools": tools} if tools else {})

        def render(messages: Sequence[Message], prompted: bool) -> Rendering:
            return template.render(messages, variables | {"add_generation_prompt": prompted})

        rendering = render(messages, False)
        check_complete(rendering, messages, render)
        turns = Turns(rendering, messages, render, self._specials.names)
        encode = self._specials.encode_escaped if typed else self._specials.encode_parsed
        ids = encode(rendering.text)

        def tokens_in(spans: list[Span]) -> Bools:
            return self._specials.tokens_in(sorted(spans), rendering.text, ids, encode)

        if self._options.train_on == "all":
            left_out = [
                turns.whole(i) for i, message in enumerate(messages) if not _opts_in(message)
            ]
            mask = ~tokens_in(left_out) if left_out else np.ones(len(ids), np.bool_)
        elif template.has_tags:
            tagged = tagged_spans(rendering, messages)
            if unmarked := [index for index in trained if not tagged[index]]:
                raise Malformed(
                    f"the template has no `generation` tag for message {unmarked[0] + 1}"
                )
            mask = tokens_in([span for index in trained for span in tagged[index]])
        else:
            mask = tokens_in(list(map(turns.answer, trained)))
        remarks = dropped(rendering, conversation, trained[-1]) + ["typed_names"] * typed
        return Document(ids, mask, tuple(remarks))

    def _escaped(self, conversation: Conversation) -> tuple[Conversation, bool]:
        """With stand-ins for the special tokens that it spells, and whether there were any."""
        if self._parses:
            return conversation, False
        conversation = conversation._replace(
            messages=list(map(self._joined, conversation.messages))
        )
        if not self._specials.typed_in(conversation):
            return conversation, False
        return Conversation._make(map(self._specials.escaped, conversation)), True

    def _joined(self, message: Message) -> Message:
        """With its parts as one, if a template could make a special token's name of several."""
        parts = message.get("content")
        if isinstance(parts, list):
            trimmed = "".join(part["text"].strip() for part in parts)
            if self._specials.names.occur_in(trimmed):
                return message | {"content": [{"type": "text", "text": text_of(message)}]}
        return message


def _opts_in(message: Message) -> bool:
    return bool(message.get(TRAIN, True))


def _says_something(message: Message) -> bool:
    return bool(
        text_of(message).strip() or "tool_calls" in message or message.get("function_calls")
    )
