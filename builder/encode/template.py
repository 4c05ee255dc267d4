"""Renders a chat template as transformers does, and notes which message made each part of the text.

Nothing is added to the text for that. The template's outer loops and its `generation` tags are
given statements that record how much has been written so far.
"""

import datetime
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2 import nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenreel.builder.encode.specials import Span
from tokenreel.builder.inputs.examples import Malformed, Message

_NOTES = "notes_of_this_rendering"  # the variable that has a rendering's `_Notes`
_CAPTURING = nodes.Macro, nodes.CallBlock, nodes.AssignBlock, nodes.FilterBlock
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Rendering(NamedTuple):
    """A conversation's text, and where its parts are."""

    text: str
    turns: dict[int, list[Span]]  # by a message's index: what the loops wrote for it, unless blank
    generations: list[Span]  # of the `generation` tags

    def written_for(self, index: int) -> str:
        """Empty if the message has no turn."""
        turns = self.turns.get(index)
        return self.text[turns[0][0] : turns[-1][1]] if turns else ""


class Template:
    """A compiled chat template. A fault in its source raises `jinja2.TemplateSyntaxError`."""

    def __init__(self, source: str) -> None:
        environment = _Sandbox()
        tree = environment.parse(source)
        self.variables = jinja2.meta.find_undeclared_variables(tree) - {_NOTES}
        tags = _tags_in(tree)
        captured = any(_tags_in(block) for block in tree.find_all(_CAPTURING))
        self.has_tags = tags and not captured  # what a macro writes has no place yet
        _note_turns(tree)
        tree.set_lineno(1)  # for the new statements
        self._template = environment.from_string(tree)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Rendering:
        notes = _Notes(messages)
        try:
            for chunk in self._template.generate(variables, messages=messages, **{_NOTES: notes}):
                notes.chunks.append(chunk)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise Malformed(f"the chat template refuses it ({str(error).rstrip('.')})") from None
        return notes.rendering()


load_template = functools.lru_cache(maxsize=8)(Template)


def clock(date: datetime.date) -> dict[str, Any]:
    """The variable by which a template reads the time."""
    return {"strftime_now": lambda format: date.strftime(format)}


class _Notes:
    """What has been written, and at which of those chunks each turn and each tag starts or ends."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.chunks: list[str] = []
        self._messages = messages
        self._loops: list[tuple[list[Any], list[int]]] = []  # each one's items, and their edges
        self._loop: tuple[list[Any], list[int]] = [], []  # the one under way
        self._tags: list[int] = []

    def turn(self, item: object) -> None:
        """An outer loop goes on to its next item."""
        self._loop[0].append(item)
        self._loop[1].append(len(self.chunks))

    def loop_end(self) -> None:
        self._loop[1].append(len(self.chunks))
        self._loops.append(self._loop)
        self._loop = [], []

    def tag(self) -> None:
        self._tags.append(len(self.chunks))

    def rendering(self) -> Rendering:
        text = "".join(self.chunks)
        places = [0, *itertools.accumulate(map(len, self.chunks))]
        turns: dict[int, list[Span]] = {}
        for items, chunks in self._loops:
            spans = itertools.pairwise([places[chunk] for chunk in chunks])
            for index, (start, stop) in zip(self._indexes(items), spans, strict=True):
                if index is not None and text[start:stop].strip():
                    turns.setdefault(index, []).append((start, stop))
        edges = [places[chunk] for chunk in self._tags]
        tags = zip(edges[::2], edges[1::2], strict=False)
        return Rendering(text, turns, [(start, stop) for start, stop in tags if start < stop])

    def _indexes(self, items: list[Any]) -> Sequence[int | None]:
        """Which message each item of a loop is. Copies count if they have the last ones' roles."""
        messages = self._messages
        by_identity = {id(message): index for index, message in enumerate(messages)}
        found = [by_identity.get(id(item)) for item in items]
        if None not in found:
            return found
        last = range(len(messages))[-len(items) :]
        roles = [item.get("role") if isinstance(item, dict) else None for item in items]
        return last if roles == [messages[index]["role"] for index in last] else found


class _Generation(jinja2.ext.Extension):
    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_note("tag"), *body, _note("tag")]).set_lineno(line)


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        # Filters are called directly, and so cost a fraction of a function that the sandbox checks.
        self.filters |= {
            f"note_{e.__name__}": e for e in (_Notes.turn, _Notes.loop_end, _Notes.tag)
        }
        self.filters["tojson"] = _to_json
        self.globals["raise_exception"] = _raise
        del self.filters["random"], self.globals["lipsum"]  # a build must be repeatable

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`message.role` would first fail as an attribute, which takes ten times as long."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _note(event: str, *arguments: nodes.Expr) -> nodes.ExprStmt:
    notes = nodes.Name(_NOTES, "load")
    return nodes.ExprStmt(nodes.Filter(notes, f"note_{event}", list(arguments), [], None, None))


def _tags_in(node: nodes.Node) -> bool:
    return any(used.name == "note_tag" for used in node.find_all(nodes.Filter))


def _note_turns(node: nodes.Node) -> None:
    """In each loop that is in no other, and whose output is not captured."""
    for _, statements in node.iter_fields(only=("body", "elif_", "else_")):
        for statement in list(statements):
            if isinstance(statement, nodes.For):
                *_, item = statement.target, *statement.target.find_all(nodes.Name)
                assert isinstance(item, nodes.Name)
                statement.body.insert(0, _note("turn", nodes.Name(item.name, "load")))
                after = next(i for i, one in enumerate(statements, 1) if one is statement)
                statements.insert(after, _note("loop_end"))
            elif not isinstance(statement, _CAPTURING):
                _note_turns(statement)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
