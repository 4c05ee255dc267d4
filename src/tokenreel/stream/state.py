"""A run's saved state, and whether it may be resumed with the settings given now."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenreel.errors import MismatchError, UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.stream.plan import Plan
from tokenreel.stream.settings import Settings, named_sources
from tokenreel.values import Value, convert, digest, plain

_FORMAT = 1
# These change how rows are presented or were found, never which rows come.
_FREE = ("flatten", "pad_id", "pad_multiple", "allow_unfinished")
# These may be spelled differently, as long as they resolve to the same sources and weights.
_MIXING = ("sources", "weights", "temperature", "schedule")


class _State(Value, frozen=True):
    format: int
    seed: int
    epoch: int
    offset: int
    plan: str


STATE_KEYS = set(_State.__struct_fields__)


def plan_text(plan: Plan) -> str:
    """As one string, which keeps a state's keys fixed. It is also the JSON of the proto's Plan."""
    small = replace(
        plan, settings=replace(plan.settings, row_ids=None), row_ids_sha256=_listed(plan)
    )
    return msgspec.json.encode(_without_nulls(plain(small)), order="sorted").decode()


def save_state(plan: str, cursor: Cursor) -> dict[str, Any]:
    return {"format": _FORMAT, **cursor._asdict(), "plan": plan}


def read_state(state: Mapping[str, Any]) -> tuple[Plan, Cursor]:
    what = "cannot resume: this is not the result of Loader.state_dict()"
    if (
        isinstance(state, Mapping)
        and type(state.get("format")) is int
        and state["format"] != _FORMAT
    ):
        raise MismatchError(
            f"cannot resume: the state has format version {state['format']}, and this tokenreel "
            f"reads version {_FORMAT}. Upgrade tokenreel."
        )
    fields = convert(state, _State, what)
    try:
        saved = msgspec.json.decode(fields.plan, type=Plan)
    except msgspec.DecodeError as error:
        raise UsageError(f"{what}: {error}") from None
    saved = replace(saved, settings=replace(saved.settings, seed=fields.seed))
    return saved, Cursor(fields.seed, fields.epoch, fields.offset)


def restore_state(state: Mapping[str, Any], current: Plan) -> tuple[Plan, Cursor]:
    """The saved plan and cursor, if `current` asks for the same run. The data is not checked."""
    saved, cursor = read_state(state)
    was, now = saved.settings, current.settings
    if now.global_batch_size in {phase.global_batch_size for phase in saved.phases}:
        now = replace(now, global_batch_size=was.global_batch_size)  # the run has come to it
    for name in Settings.__struct_fields__:
        if name not in (*_FREE, *_MIXING, "row_ids") and getattr(was, name) != getattr(now, name):
            raise _differs(name, getattr(was, name), getattr(now, name))
    if (row_ids := saved.row_ids_sha256) != (listed := _listed(current)):
        raise _differs("the hash of row_ids", row_ids[:12] or None, listed[:12] or None)
    if (saved.names, saved.phases) != (current.names, current.phases):
        spelled_out = saved.names in (current.names, sorted(named_sources(now)))
        for name in _MIXING[spelled_out:]:
            if _canonical(was, name) != _canonical(now, name):
                raise _differs(name, plain(getattr(was, name)), plain(getattr(now, name)))

    # Datasets may have moved. The digests, not the names, say whether the data is the same.
    homes = {name: name for name in named_sources(was) if name in current.names} | named_sources(
        now
    )
    pins = []
    for pin in saved.pins:
        dataset, _, source = homes.get(pin.name, pin.reference).rpartition(":")
        pins.append(replace(pin, dataset=dataset, source=source))
    return Plan(now, tuple(pins), saved.phases, current.row_ids_sha256), cursor


def _listed(plan: Plan) -> str:
    return digest(plan.settings.row_ids) if plan.settings.row_ids else plan.row_ids_sha256


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, tuple | list) else value


def _canonical(settings: Settings, name: str) -> object:
    return sorted(named_sources(settings)) if name == "sources" else getattr(settings, name)


def _differs(name: str, was: object, now: object) -> MismatchError:
    then = ", and then `amend`" if name in (*_MIXING, "global_batch_size") else ""
    return MismatchError(
        f"cannot resume: {name} was {was!r} in the checkpoint and is {now!r} now, so the run would "
        f"not go on as it began. Use the saved value, {was!r}{then}, or start a new run."
    )
