"""Converts between protobuf messages and values. Their fields have the same names."""

from collections.abc import Callable, Mapping, MutableSequence, Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from msgspec.structs import asdict

from tokenreel.arrays import Ints
from tokenreel.errors import UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.store.snapshot import Info
from tokenreel.stream.plan.features import stated
from tokenreel.stream.plan.plan import Pin, Plan
from tokenreel.stream.plan.rules import make_settings
from tokenreel.stream.plan.sources import spelled_sources
from tokenreel.stream.settings import (
    MAX_LISTED_ROWS,
    MAX_PHASES,
    MAX_QUARANTINED,
    MAX_SOURCES,
    MAX_WEIGHTS,
    Settings,
)
from tokenreel.v1 import data_pb2 as pb
from tokenreel.values import Value, convert, plain

V = TypeVar("V", bound=Value)
M = TypeVar("M", bound=Message)

_BY_SOURCE = ("sources", "unfinished")  # of `Info`


def fields_of(value: Any) -> Any:
    """A message's set fields as plain values. Unset ones then take the value's own defaults."""
    if isinstance(value, Message):
        return {field.name: fields_of(item) for field, item in value.ListFields()}
    if isinstance(value, Mapping):
        return {key: fields_of(value[key]) for key in sorted(value)}
    return [fields_of(item) for item in value] if isinstance(value, MutableSequence) else value


def all_fields_of(value: Any) -> Any:
    """Likewise, with those that are at their defaults too."""
    if isinstance(value, Message):
        return {f.name: all_fields_of(getattr(value, f.name)) for f in value.DESCRIPTOR.fields}
    if isinstance(value, MutableSequence):
        return list(map(all_fields_of, value))
    return fields_of(value)


def as_fields(value: Value) -> dict[str, Any]:
    """The arguments that make a value's message."""
    special: dict[type, Callable[[Any], Any]] = {Plan: plan_message, Cursor: cursor_message}
    fields = asdict(value).items()
    return {name: (special.get(type(item)) or plain)(item) for name, item in fields}


def message_of(kind: type[M], fields: Mapping[str, Any]) -> M:
    """As `kind(**fields)`, which in protobuf 5 takes no dicts as the values of a map."""
    arguments = dict(fields)
    for name, value in fields.items():
        entry: Any = kind.DESCRIPTOR.fields_by_name[name].message_type
        if entry and entry.GetOptions().map_entry and (inner := entry.fields[1].message_type):
            made: Any = GetMessageClass(inner)
            arguments[name] = {key: message_of(made, item) for key, item in value.items()}
    return kind(**arguments)


def read_value(message: Message, kind: type[V]) -> V:
    """The value that a message's fields make. Those that it does not have are left out."""
    special: dict[type, Callable[[Any], Any]] = {pb.Plan: read_plan, pb.Cursor: read_cursor}
    fields = {
        field.name: special.get(type(item), fields_of)(item)
        for field, item in message.ListFields()
        if field.name in kind.__struct_fields__
    }
    return convert(fields, kind, message.DESCRIPTOR.name)


def settings_message(settings: Settings) -> pb.Settings:
    fields: dict[str, Any] = stated(settings) | {"sources": spelled_sources(settings)}
    rows = (("", row) if isinstance(row, int) else row for row in settings.row_ids or ())
    fields["row_ids"] = [pb.RowRef(source=source, row_id=row_id) for source, row_id in rows]
    return pb.Settings(**fields)


def _check_counts(settings: pb.Settings, pins: int = 0, phases: Sequence[pb.Phase] = ()) -> None:
    """Refuse an oversized message before it is turned into Python objects."""
    mixes: list[Any] = [settings, *settings.schedule[:MAX_PHASES], *phases[:MAX_PHASES]]
    weights = [len(mix.weights) for mix in mixes]
    for what, count, limit in (
        ("phases", max(len(settings.schedule) + 1, len(phases)), MAX_PHASES),
        ("sources", max(pins, len(settings.sources), *weights), MAX_SOURCES),
        ("weights", sum(weights), 2 * MAX_WEIGHTS),
        ("quarantined documents", sum(len(p.quarantine) for p in phases), MAX_QUARANTINED),
        ("row_ids", len(settings.row_ids), MAX_LISTED_ROWS),
    ):
        if count > limit:
            raise UsageError(f"the request has {count:,} {what}, and the limit is {limit:,}.")


def read_settings(message: pb.Settings) -> Settings:
    _check_counts(message)
    fields = fields_of(message)
    if message.row_ids:
        fields["row_ids"] = [
            (row.source, row.row_id) if row.source else row.row_id for row in message.row_ids
        ]
    return make_settings(fields, {})


def plan_message(plan: Plan) -> pb.Plan:
    settings = settings_message(plan.settings)
    return pb.Plan(settings=settings, pins=plain(plan.pins), phases=plain(plan.phases))


def with_pins(message: pb.Plan, pins: Sequence[Pin]) -> pb.Plan:
    """A copy with other pins. This is far quicker than `plan_message` for a large plan."""
    copied = pb.Plan()
    copied.CopyFrom(message)
    copied.ClearField("pins")
    copied.MergeFrom(pb.Plan(pins=plain(pins)))
    return copied


def read_plan(message: pb.Plan) -> Plan:
    if not message.pins:
        raise UsageError("the request has no plan. Get one from ResolvePlan, or use GetBatch.")
    _check_counts(message.settings, len(message.pins), message.phases)
    fields = {"pins": fields_of(message.pins), "phases": fields_of(message.phases)}
    fields["row_ids_sha256"] = message.row_ids_sha256
    return convert({"settings": read_settings(message.settings), **fields}, Plan, "plan")


def read_pins(pins: Sequence[pb.Pin]) -> tuple[Pin, ...]:
    return convert(list(map(fields_of, pins)), tuple[Pin, ...], "the server's reply")


def cursor_message(cursor: Cursor) -> pb.Cursor:
    return pb.Cursor(**cursor._asdict())


def read_cursor(message: pb.Cursor) -> Cursor:
    return Cursor(message.seed, message.epoch, message.offset)


def info_message(info: Info) -> pb.Info:
    """Release 0.1 knows no status "stopped", so that is sent as "building", with its error."""
    fields = plain(info) | {"status": info.status.replace("stopped", "building")}
    for key in _BY_SOURCE:
        fields[key] = {name: {"splits": splits} for name, splits in fields[key].items()}
    return message_of(pb.Info, fields)


def read_info(message: pb.Info) -> Info:
    fields = fields_of(message)
    for key in _BY_SOURCE:
        fields[key] = {name: one.get("splits", {}) for name, one in fields.get(key, {}).items()}
    if message.status == "building" and message.error:
        fields["status"] = "stopped"
    return convert(fields, Info, "the server's reply")


def integers(field: Any) -> Ints:
    return np.array(field[:], np.int64)
