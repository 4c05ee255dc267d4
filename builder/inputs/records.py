"""What every input format reads from, and what it yields."""

import enum
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tokenreel.builder.recipe import SourceRecipe
from tokenreel.wording import listed

# Ten times "War and Peace". Tokenizing takes up to 15 times a text's size in memory, or 120 times
# before tokenizers 1.0.
MAX_DOCUMENT_BYTES = 32 * 2**20


class Input(NamedTuple):
    name: str  # as the recipe reaches it; this is what origins and messages show
    path: str  # a real path, or a URL; one on the Hub is pinned to a commit
    size: int
    stamp: str  # changes when the content may have: a time, an ETag or the Hub's hash
    format: str

    @property
    def remote(self) -> bool:
        return "://" in self.path

    @property
    def on_hub(self) -> bool:
        return self.path.startswith("hf://")


class Broken(NamedTuple):
    reason: str
    fatal: bool = False  # the rest of the file is in doubt, so it cannot be skipped


class Blank(enum.Enum):
    LINE = 0  # not a record, but it has a line number


# The line or row number, the text (None if null), the record's own id, and its fields' values.
Record = tuple[int, str | Broken | Blank | None, str | None, Sequence[Any]]

TOO_LARGE = Broken(
    f"the record is larger than {MAX_DOCUMENT_BYTES >> 20} MiB, the limit on one document"
)
NOT_UTF8 = Broken("it is not UTF-8; name the file's encoding with --encoding, such as cp1252")
_MISSING = object()
_SURELY_SMALL = MAX_DOCUMENT_BYTES // 4  # characters


def no_such_key(text_key: str, found: Iterable[str], fatal: bool = False) -> Broken:
    keys = listed(map(repr, found), most=20) or "none"
    return Broken(f"there is no key {text_key!r} (found: {keys}); set --text-key", fatal)


def bare(number: int, content: str | Broken | Blank | None) -> Record:
    """A record with no id and no fields."""
    return number, content, None, ()


def record_reader(source: SourceRecipe) -> Callable[[int, Any], Record]:
    """Makes records from parsed values: objects, or bare strings."""
    text_key, id_key = source.text_key, source.id_key
    paths = [field.path for field in source.named_fields]

    def read(number: int, value: Any) -> Record:
        if not isinstance(value, dict):
            return bare(number, as_text(value, "the record"))
        text, name = value.get(text_key), value.get(id_key)
        fields = [_field(value, path) for path in paths] if paths else ()
        if type(text) is str and len(text) < _SURELY_SMALL and "." not in id_key:
            return number, text, as_id(name), fields  # the usual case, in the fewest calls
        text = _look_up(value, text_key)
        if text is _MISSING:
            return bare(number, no_such_key(text_key, _keys(value)))
        return number, as_text(text, repr(text_key)), as_id(_look_up(value, id_key)), fields

    return read


def _field(record: dict[str, Any], path: str) -> Any:
    value = _look_up(record, path)
    return None if value is _MISSING else value


def as_text(value: Any, what: str) -> str | Broken | None:
    if isinstance(value, str):
        may_be_large = len(value) > _SURELY_SMALL
        large = may_be_large and len(value.encode(errors="replace")) > MAX_DOCUMENT_BYTES
        return TOO_LARGE if large else value
    if value is None or value != value:  # NaN, which is how pandas writes a missing text
        return None
    if isinstance(value, bytes):
        try:
            return as_text(value.decode(), what)
        except UnicodeDecodeError:
            return Broken(f"{what} holds bytes that are not UTF-8")
    kinds: dict[type, str] = {dict: "an object", list: "a list"}
    kind = kinds.get(type(value)) or f"the value {value}"
    return Broken(f"{what} is {kind}, not text; set --text-key to a field that holds a string")


def as_id(value: Any) -> str | None:
    if type(value) is str and value.isascii():
        return value or None
    if value is None or value is _MISSING or value != value:
        return None
    text = json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)
    return text if text.isascii() else text.encode(errors="replace").decode()


def _look_up(value: Any, key: str) -> Any:
    """A key as written, or else as a dotted path through objects and lists."""
    if isinstance(value, dict) and key in value:
        return value[key]
    for part in key.split("."):
        if value is None:
            return None
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return _MISSING
    return value


def _keys(value: dict[str, Any], depth: int = 3) -> Iterable[str]:
    for key, item in value.items():
        if isinstance(item, dict) and item and depth:
            yield from (f"{key}.{inner}" for inner in _keys(item, depth - 1))
        else:
            yield key
