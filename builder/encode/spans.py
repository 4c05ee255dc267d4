"""Finds the text that a conversation is trained on, in its one final rendering.

With `generation` tags, that is what they enclose. Without, an assistant's span runs from just after
the generation prompt through the special token that ends its turn. Nothing is guessed: where the
rendering does not bear that out, the conversation is refused.
"""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence

from tokenreel.builder.encode.names import Names
from tokenreel.builder.encode.specials import Span
from tokenreel.builder.encode.template import Rendering
from tokenreel.builder.inputs.examples import Malformed, Message

_TAG = r"<[^<>\s]+>|\[[^][\s]+\]"
_PIECES = re.compile(rf"{_TAG}|.", re.DOTALL)  # a tag matches whole, or not at all
# The end of a generation prompt that a finished turn need not have. DeepSeek-R1's prompt ends in
# "<think>\n", and Gemma 4's in "<|channel>thought\n<channel|>".
_PREFILL = re.compile(rf"\s*|(?=.*(?:think|thought))(?:\s|{_TAG}|thought)*", re.DOTALL | re.I)
# Two rounds, since a template may write the first question apart, with the tools.
_SIMPLEST = [{"role": role, "content": "Hello."} for role in ("user", "assistant") * 2]

Render = Callable[[Sequence[Message], bool], Rendering]  # with a generation prompt, or without


def uncertain(reason: str) -> Malformed:
    return Malformed(
        f"its mask is uncertain: {reason}. Use a --chat-template that has `generation` tags, or "
        "--train-on all"
    )


def tagged_spans(rendering: Rendering, messages: Sequence[Message]) -> dict[int, list[Span]]:
    """By each assistant message's index. A tag belongs to the last one that began before it."""
    answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    tags = rendering.generations
    if not all(index in rendering.turns for index in answers):
        if len(tags) != len(answers):
            raise Malformed(
                f"its mask is uncertain: the template marks {len(tags)} generations, for "
                f"{len(answers)} assistant messages"
            )
        return {index: [tag] for index, tag in zip(answers, tags, strict=True)}
    starts = [rendering.turns[index][0][0] for index in answers]
    spans: dict[int, list[Span]] = {index: [] for index in answers}
    for tag in tags:
        if begun := bisect.bisect_right(starts, tag[0]):
            spans[answers[begun - 1]].append(tag)
    return spans


class Turns:
    """The turns of a rendering that has no tags."""

    def __init__(
        self, rendering: Rendering, messages: Sequence[Message], render: Render, specials: Names
    ) -> None:
        self._rendering = rendering
        self._messages = messages
        self._render = render
        self._specials = specials
        self._prompts: dict[str, str] = {}  # by the role that speaks before

    def whole(self, index: int) -> Span:
        """All that the template wrote for a message."""
        spans = self._rendering.turns.get(index, ())
        if len(spans) != 1:
            raise uncertain(f"the template does not write message {index + 1} as a turn of its own")
        return spans[0]

    def answer(self, index: int) -> Span:
        """What the model itself would write of an assistant message."""
        start, stop = self.whole(index)
        if index + 1 < len(self._messages):
            self.whole(index + 1)  # or else it may be inside this turn, as a tool's reply can be
        start = self._after_prompt(index, start, stop)
        return start, self._end_of_turn(index, start, stop)

    def _after_prompt(self, index: int, start: int, stop: int) -> int:
        text = self._rendering.text
        prompt = self._prompt(index)
        if text.startswith(prompt, start, stop):
            return start + len(prompt)
        for place in self._possible_starts(prompt, start, stop):
            matched = 0
            for piece in _PIECES.findall(prompt):
                if not text.startswith(piece, place + matched, stop):
                    break
                matched += len(piece)
            if _PREFILL.fullmatch(prompt, matched):
                return place + matched
        raise uncertain(f"message {index + 1} does not follow the generation prompt, {prompt!r}")

    def _possible_starts(self, prompt: str, start: int, stop: int) -> Iterator[int]:
        """SmolLM2 puts a default system message in the first turn, whoever speaks it."""
        yield start
        if self._specials.pattern.match(prompt):
            names = self._specials.pattern.finditer(self._rendering.text, start, stop)
            yield from (name.start() for name in names)

    def _end_of_turn(self, index: int, start: int, stop: int) -> int:
        turn = self._rendering.text[start:stop].rstrip()
        if not self._specials.at_end_of(turn):
            if ending := re.search(r"<[|｜][^<>\s]+>$", turn[-100:]):  # noqa: RUF001
                raise Malformed(
                    f"the template ends a turn with {ending[0]}, which is not a special token of "
                    "this tokenizer; use the tokenizer of the template's own model"
                )
            raise uncertain(
                f"the template ends message {index + 1} with {turn[-16:]!r}, and no special token "
                "of this tokenizer, so the model would not learn to stop"
            )
        return start + len(turn)

    def _prompt(self, index: int) -> str:
        """The generation prompt before a message. It may depend on the system's, or on a tool's."""
        role = self._messages[index - 1]["role"] if index else "assistant"
        if role not in self._prompts:
            if role == "assistant" or index - 1 not in self._rendering.turns:
                asked = _SIMPLEST[:-1]
                renderings = self._render(_SIMPLEST, False), self._render(asked, True)
                self._prompts[role] = _prompt_after(len(asked) - 1, *renderings)
            else:
                prompted = self._render(self._messages[:index], True)
                self._prompts[role] = _prompt_after(index - 1, self._rendering, prompted)
        return self._prompts[role]


def _prompt_after(index: int, finished: Rendering, prompted: Rendering) -> str:
    """What follows a message in `prompted`, where it is the last, beyond its own turn."""
    if index in finished.turns and index in prompted.turns:
        own = finished.text[slice(*finished.turns[index][-1])]
        start, stop = prompted.turns[index][-1]
        if prompted.text.startswith(own, start):
            return prompted.text[start + len(own) :]
        if prompted.text[start:] == own.removesuffix("</think>") + "<think>":
            return ""  # DeepSeek V4 writes the prompt in the asker's turn, open or closed
        # Mistral writes the tools in the last question, so only the two turns' ends are alike.
        last_piece = _PIECES.findall(own.rstrip()[-100:])[-1]
        if prompted.text[start:stop].rstrip().endswith(last_piece):
            return prompted.text[stop:]
    raise uncertain(f"the template's generation prompt cannot be told from message {index + 1}")
