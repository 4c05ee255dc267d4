"""docs/api.md has every public name, with its arguments, and no other name."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pytest

import tokenreel
from tokenreel.builder.api import BackgroundBuild
from tokenreel.builder.report import Report
from tokenreel.store.snapshot import Info

PROJECT = Path(__file__).parents[1]
CLASSES = [tokenreel.Loader, tokenreel.Step, tokenreel.Batch, tokenreel.Dataset]
CLASSES += [Info, Report, BackgroundBuild]
# The page gives no arguments for these: programs do not call them, or a guide lists the arguments.
BARE = {"Batch", "Dataset", "Settings", "Step", "torchtitan.DataLoader"}


def listed(*titles):
    """The first cell of each row in these sections' tables."""
    page = (PROJECT / "docs/api.md").read_text()
    sections = (page.partition(f"\n## {title}\n")[2].partition("\n## ")[0] for title in titles)
    return sorted(re.findall(r"^\| `(.*?)` \|", "".join(sections), re.MULTILINE))


def written(name, function):
    """A function's syntax tree as the page writes it, such as `explain(step, *, world_size)`."""
    arguments = function.args
    words = [a.arg for a in (*arguments.posonlyargs, *arguments.args) if a.arg != "self"]
    if arguments.vararg:
        words.append(f"*{arguments.vararg.arg}")
    elif arguments.kwonlyargs:
        words.append("*")
    words += [a.arg for a in arguments.kwonlyargs]
    if arguments.kwarg:
        words.append(f"**{arguments.kwarg.arg}")
    return f"{name}({', '.join(words)})"


def entry(name, value):
    if not inspect.isfunction(value):
        return name
    return written(name, ast.parse(textwrap.dedent(inspect.getsource(value))).body[0])


def exported(name):
    value = getattr(tokenreel, name)
    if not inspect.isclass(value):
        return entry(name, value)
    if name in BARE or issubclass(value, Exception):
        return name
    if name == "Loader":
        return entry(name, value.__init__)
    return f"{name}({', '.join(inspect.signature(value).parameters)})"


def members(kind):
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("tokenreel"):
            found |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    return [entry(name, value) for name, value in found.items() if not name.startswith("_")]


def adapters(path):
    """Read from the source, since importing an adapter imports its framework."""
    body = ast.parse(path.read_text()).body
    assigned = {ast.unparse(n.targets[0]): n.value for n in body if isinstance(n, ast.Assign)}
    defined = {n.name: n for n in body if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    for own in ast.literal_eval(assigned.get("__all__", "[]")):
        name = f"{path.stem}.{own}"
        node = defined[own]
        if isinstance(node, ast.ClassDef):
            [node] = (n for n in node.body if getattr(n, "name", "") == "__init__")
        yield name if name in BARE else written(name, node)


def test_the_page_has_what_the_package_exports():
    assert listed("Functions", "Classes", "Errors") == sorted(map(exported, tokenreel.__all__))


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_the_page_has_the_members_of_a_class(kind):
    assert listed(kind.__name__) == sorted(members(kind))


def test_the_page_has_the_adapters():
    paths = (PROJECT / "trainer/adapters").glob("*.py")
    public = sorted(name for path in paths for name in adapters(path))
    assert public
    assert listed("Adapters") == public
