"""The public surface, a promise to a line. `python -m tests.compat.surface` records new ones."""

import importlib
import inspect
import re
import typing
from pathlib import Path

import click
import msgspec

import tokenreel
from tests.support import PROJECT
from tokenreel.builder.api import BackgroundBuild
from tokenreel.builder.mask_report import MaskReport
from tokenreel.builder.progress import Progress
from tokenreel.builder.recipe import HeldOut, Recipe
from tokenreel.builder.report import Report
from tokenreel.builder.source_recipe import Chat, Fim, SourceRecipe
from tokenreel.cli import tokenreel as commands
from tokenreel.curate.selection import Kept, Selection
from tokenreel.store.origins import Origin
from tokenreel.store.parts import Part
from tokenreel.store.snapshot import Info, SplitInfo
from tokenreel.stream.dataset import Rows
from tokenreel.stream.inspect.documents import Document
from tokenreel.stream.inspect.explain import ExplainedRow, Explanation, Piece
from tokenreel.stream.inspect.locate import Location, Place
from tokenreel.stream.plan.history import Milestone
from tokenreel.stream.settings import Change
from tokenreel.v1 import builder_pb2, data_pb2

RECORDED = Path(__file__).with_name("surface.txt")
# Programs get these from calls, or write their keys. They need not import them.
_RESULTS = [BackgroundBuild, Progress, Report, Info, SplitInfo, Origin, Rows]
_RESULTS += [Explanation, ExplainedRow, Piece, Document, Location, Place, Selection, Kept]
_RESULTS += [MaskReport, Milestone, Part]
_KEYS = [Recipe, SourceRecipe, Chat, Fim, HeldOut, Change, tokenreel.Settings]
_SOURCE = "src", "builder", "dataserver", "trainer"
_PROTOCOLS = {"__init__", "__iter__", "__len__", "__getitem__", "__enter__"}


def _function(name, function):
    yield f"{name}()"
    for place, (key, parameter) in enumerate(inspect.signature(function).parameters.items()):
        position = f" at {place}" * (parameter.kind == parameter.POSITIONAL_OR_KEYWORD)
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        if key != "self":
            yield f"{name}({key}{default}{position})"


def _class(kind, made_by_programs):
    yield f"class {kind.__name__}"
    own = [base for base in kind.__mro__ if base.__module__.startswith("tokenreel")]
    if issubclass(kind, Exception):
        yield from (f"class {kind.__name__} is a {base.__name__}" for base in kind.__mro__[1:-3])
    for base in own:
        for key, member in (inspect.get_annotations(base) | vars(base)).items():
            wanted = key in _PROTOCOLS and (made_by_programs or key != "__init__")
            if key.startswith("_") and not (wanted and (key != "__init__" or base is kind)):
                continue
            if getattr(member, "__annotations__", {}).get("return") is typing.NoReturn:
                continue  # it is there to refuse
            name = f"{kind.__name__}.{key}"
            yield from _function(name, member) if inspect.isfunction(member) else [name]


def _choices(hint):
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        yield from parts
    elif origin in (typing.Annotated, typing.Union):
        yield from (choice for part in parts for choice in _choices(part))


def _keys(kind):
    for field in msgspec.structs.fields(kind):
        default = "" if field.default is msgspec.NODEFAULT else f" = {field.default!r}"
        yield f"key {kind.__name__}.{field.name}{default}"
        yield from (f"key {kind.__name__}.{field.name}: {v}" for v in _choices(field.type))


def _flags():
    for name, command in commands.commands.items():
        for parameter in command.params:
            default = (
                parameter.default if isinstance(parameter.default, str | int | float) else None
            )
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"tokenreel {name} {flag}" + (f" = {default}" if default else "")
                if isinstance(parameter.type, click.Choice):
                    yield from (f"tokenreel {name} {flag} {c}" for c in parameter.type.choices)


def _proto(file):
    for service in file.services_by_name.values():
        for method in service.methods:
            reply = "stream " * method.server_streaming + method.output_type.name
            yield f"rpc {method.full_name}({method.input_type.name}) {reply}"
    for message in file.message_types_by_name.values():
        for field in message.fields:
            kind = field.message_type.name if field.message_type else f"type {field.type}"
            if kind.endswith("Entry"):
                value = field.message_type.fields_by_name["value"]
                kind = f"map to {value.message_type.name if value.message_type else value.type}"
            shape = "repeated " * field.is_repeated + "optional " * field.has_presence
            yield f"proto {message.name}.{field.name} = {field.number}: {shape}{kind}"


def _named_in_source():
    paths = [path for top in _SOURCE for path in (PROJECT / top).rglob("*.py")]
    text = "".join(path.read_text() for path in paths)
    yield from (f"variable {name}" for name in re.findall(r'"(TOKENREEL_[A-Z_]*[A-Z])"', text))
    served = "".join(path.read_text() for path in paths if path.parent.name != "curate")  # not SQL
    yield from (f"metric {name}" for name in re.findall(r'"(tokenreel_[a-z_]*[a-z])"', served))
    for path in (PROJECT / "trainer/adapters").glob("*.py"):
        names = re.findall(r'__all__ = \["(\w+)"\]', path.read_text())
        yield from (f"tokenreel.trainer.adapters.{path.stem}.{name}" for name in names)


def surface():
    lines = [
        *_flags(),
        *_named_in_source(),
        *_proto(data_pb2.DESCRIPTOR),
        *_proto(builder_pb2.DESCRIPTOR),
    ]
    for name in tokenreel.__all__:
        public = getattr(tokenreel, name)
        made = name not in ("Dataset", "Step")
        lines += _class(public, made) if inspect.isclass(public) else _function(name, public)
    lines += _function(
        "attach", importlib.import_module("tokenreel.trainer.adapters.accelerate").attach
    )
    lines += (line for kind in _RESULTS for line in _class(kind, made_by_programs=False))
    lines += (line for kind in _KEYS for line in _keys(kind))
    return set(lines)


if __name__ == "__main__":
    known = RECORDED.read_text().splitlines() if RECORDED.exists() else []
    RECORDED.write_text("".join(f"{line}\n" for line in sorted({*known, *surface()})))
