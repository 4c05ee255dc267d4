"""What every input format reads from, and what it yields."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tokenreel.builder.inputs.conversations import prompt_and_completion, whole_conversation
from tokenreel.builder.inputs.examples import Example, Malformed, given_ids
from tokenreel.builder.source_recipe import SourceRecipe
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


class Blank(NamedTuple):
    """Consecutive blank lines. They are not records, but they have line numbers."""

    lines: int = 1


class Doubtful(str):
    """A text that is used as it was read, though the file may well have meant something else."""

    doubt: str

    @classmethod
    def of(cls, text: str, doubt: str) -> "Doubtful":
        marked = cls(text)
        marked.doubt = doubt
        return marked


Content = str | Example | Broken | Blank | None  # None if it is null
# The line or row number, the content, the record's own id, and its fields' values.
Record = tuple[int, Content, str | None, Sequence[Any]]

TOO_LARGE = Broken(
    f"the record is larger than {MAX_DOCUMENT_BYTES >> 20} MiB, the limit on one document"
)
NOT_UTF8 = Broken("it is not UTF-8; name the file's encoding with --encoding, such as cp1252")
_MISSING = object()
_SURELY_SMALL = MAX_DOCUMENT_BYTES // 4  # characters


_USUAL_KEYS = {
    "messages": "--chat messages",
    "conversations": "--chat conversations",
    "completion": "--prompt-key prompt --completion-key completion",
    "input_ids": "--tokens-key input_ids",
}


def no_such_key(
    source: SourceRecipe, key: str, found: Iterable[str], fatal: bool = False, other: str = ""
) -> Broken:
    keys = list(found)
    flag = next(flag for flag, named in source.content_keys.items() if named == key)
    usual = (
        _USUAL_KEYS[name]
        for name in keys
        if name in _USUAL_KEYS.keys() - source.content_keys.values()
    )
    other = other or next((f", or use {way}" for way in usual), "")
    shown = listed(map(repr, keys), most=20) or "none"
    return Broken(f"there is no key {key!r} (found: {shown}); set {flag}{other}", fatal)


def _lacking(source: SourceRecipe, key: str, record: dict[str, Any]) -> Broken:
    """It may be no record, but what holds them."""

    def are_records(values: Iterable[Any]) -> bool:
        first = next(iter(values), None)
        return isinstance(first, dict) and _look_up(first, key) is not _MISSING

    def lists(value: dict[str, Any], path: str) -> Iterator[str]:
        for name, item in value.items():
            if isinstance(item, list) and are_records(item):
                yield path + name
            elif isinstance(item, dict) and not path:
                yield from lists(item, f"{name}.")

    if record.keys() == {"columns", "index", "data"}:
        advice = '; pandas wrote it with orient="split", so save it with orient="records"'
        return no_such_key(source, key, _keys(record), other=advice)
    by_number = all(map(str.isdecimal, record)) and are_records(record.values())
    holder = "." if by_number else next(lists(record, ""), "")
    other = holder and f", or in a JSON file, read the records inside with --records-key {holder}"
    return no_such_key(source, key, _keys(record), other=other)


def bare(number: int, content: Content) -> Record:
    """A record with no id and no fields."""
    return number, content, None, ()


def items_in(content: Content) -> int:
    """How many lines or records it stands for, as receipts count them."""
    return content.lines if type(content) is Blank else 1


class Items(Iterator[Record]):
    """Records that can be taken by their count of items, which may end among blank lines.

    >>> items = Items([bare(1, Blank(3)), bare(4, "a")])
    >>> [record[:2] for record in items.take(2)], [record[:2] for record in items]
    ([(1, Blank(lines=2))], [(3, Blank(lines=1)), (4, 'a')])
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self._records = iter(records)
        self._held: list[Record] = []

    def __next__(self) -> Record:
        return self._held.pop() if self._held else next(self._records)

    def take(self, count: int) -> Iterator[Record]:
        while count and (record := next(self, None)):
            number, content = record[:2]
            if (items := items_in(content)) > count:
                self._held.append(bare(number + count, Blank(items - count)))
                record = bare(number, Blank(count))
            count -= min(items, count)
            yield record


def after(records: Iterator[Record], items: int) -> Iterator[Record]:
    """All but the first items."""
    if items:
        records = Items(records)
        for _ in records.take(items):
            pass
    yield from records


def size_of(content: Content) -> int:
    """About its bytes."""
    if isinstance(content, str):
        return len(content)
    return len(content.whole) if isinstance(content, Example) else 0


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
            return bare(number, _lacking(source, text_key, value))
        return number, as_text(text, repr(text_key)), as_id(_look_up(value, id_key)), fields

    def read_example(number: int, value: Any) -> Record:
        if not isinstance(value, dict):
            return bare(number, None if value is None else Broken("the record is not an object"))
        fields = [_field(value, path) for path in paths]
        return number, example(value), as_id(_look_up(value, id_key)), fields

    example = example_reader(source)
    return read_example if source.has_examples else read


def example_reader(source: SourceRecipe) -> Callable[[dict[str, Any]], Content]:
    keys = list(source.content_keys.values())
    always_rendered = source.always_rendered

    def read(record: dict[str, Any]) -> Content:
        values = {key: _look_up(record, key) for key in keys}
        for key, value in values.items():
            if value is _MISSING:
                return _lacking(source, key, record)
        if any(v is None or (isinstance(v, float) and v != v) for v in values.values()):
            return None
        try:
            if source.tokens_key:
                example = given_ids(values, labels=bool(source.labels_key))
                if not source.masked and record.get("labels") is not None:
                    example = example._replace(remarks=("labels_dropped",))
            elif source.completion_key:
                example = prompt_and_completion(record, values, always_rendered)
            else:
                example = whole_conversation(record, keys[0], values[keys[0]])
        except Malformed as error:
            return Broken(str(error))
        except RecursionError:
            return Broken("it is nested too deeply")
        return TOO_LARGE if size_of(example) > MAX_DOCUMENT_BYTES else example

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
    others = ", or use --chat or --tokens-key" if isinstance(value, list) else ""
    column = isinstance(value, dict) and all(map(str.isdecimal, value))  # as pandas writes one
    if what != "the record" and (column or (others and value and isinstance(value[0], str))):
        others += f". If it is a JSON file's column of texts, use --records-key {what}"
    return Broken(
        f"{what} is {kind}, not text; set --text-key to a field that holds a string{others}"
    )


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
