"""A run's saved state, and whether it may be resumed with the settings given now."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tokenreel.errors import MismatchError, TokenreelError, UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.stream.plan.features import needed_by, stated
from tokenreel.stream.plan.lengths import NEW_STAGE
from tokenreel.stream.plan.listed import list_hash, with_list_hashed
from tokenreel.stream.plan.plan import Pin, Plan
from tokenreel.stream.plan.rules import check_settings
from tokenreel.stream.plan.sources import SourceRef, named_sources
from tokenreel.stream.plan.written import as_written
from tokenreel.stream.settings import Resume, Settings, resumed_as, whole_seq_len
from tokenreel.values import Value, convert, plain, reworded

_LATEST_FORMAT = 2


class _State(Value, frozen=True):
    format: int
    seed: int
    epoch: int
    offset: int
    plan: str


STATE_KEYS = set(_State.__struct_fields__)


class SavedPlan(NamedTuple):
    """The part of a state that stays the same from step to step."""

    format: int
    text: str  # one string, which keeps a state's keys fixed; also the JSON of the proto's Plan

    @classmethod
    def of(cls, plan: Plan) -> "SavedPlan":
        small = with_list_hashed(plan)
        fields = plain(small) | {"settings": stated(small.settings)}
        for pin in fields["pins"]:
            pin["masked"] = pin["masked"] or None  # left out, so that 0.1 can read the state
        text = msgspec.json.encode(_without_nulls(fields), order="sorted").decode()
        return cls(_format_for(plan), text)

    def state(self, cursor: Cursor) -> dict[str, Any]:
        return {"format": self.format, **cursor._asdict(), "plan": self.text}


def read_state(state: Mapping[str, Any]) -> tuple[Plan, Cursor]:
    what = "cannot resume: this is not the result of Loader.state_dict()"
    version = state.get("format") if isinstance(state, Mapping) else None
    if type(version) is int and not 1 <= version <= _LATEST_FORMAT:
        raise _too_new(f"format version {version}")
    fields = convert(state, _State, what)
    try:
        saved = msgspec.json.decode(fields.plan, type=Plan)
        check_settings(saved.settings)
    except (msgspec.DecodeError, TokenreelError) as error:
        if unknown := re.search(r"unknown field (`.*?`)", str(error)):
            raise _too_new(unknown[1]) from None
        malformed = type(error) is msgspec.DecodeError
        problem = "its `plan` is cut or damaged." if malformed else reworded(error)
        raise UsageError(f"{what}: {problem}") from None
    if fields.format > _format_for(saved):
        raise _too_new(f"a feature of format version {fields.format}")
    saved = replace(saved, settings=replace(saved.settings, seed=fields.seed))
    return saved, Cursor(fields.seed, fields.epoch, fields.offset)


def states_in(content: object) -> Iterator[Any]:
    """Each state in a checkpoint's nested values."""
    if isinstance(content, Mapping):
        if content.keys() >= STATE_KEYS:
            yield content
            return
        content = list(content.values())
    if isinstance(content, list | tuple):
        for item in content:
            yield from states_in(item)


def basis_for(settings: Settings, saved: Plan | None) -> Settings | Plan:
    """What to start a run from: its saved plan, unless the settings must be resolved afresh."""
    if saved:
        settings = _as_it_began(settings, saved)
    if saved and settings.pad_id is not None:
        free = {name: getattr(settings, name) for name in resumed_as(Resume.FREE)}
        if replace(saved.settings, **free) == settings:
            return replace(saved, settings=settings)
    return settings


def restore_state(state: Mapping[str, Any], current: Plan) -> tuple[Plan, Cursor]:
    """The saved plan and cursor, if `current` asks for the same run. The data is not checked."""
    saved, cursor = read_state(state)
    was = saved.settings
    now = _as_it_began(current.settings, saved)
    if whole_seq_len(was) != whole_seq_len(now) and (now.max_seq_len or not was.max_seq_len):
        name = "max_seq_len" if was.seq_len == now.seq_len else "seq_len"
        raise MismatchError(
            f"cannot resume: {name} was {getattr(was, name)} in the checkpoint and is "
            f"{getattr(now, name)} now. Use the saved value, {getattr(was, name)}. {NEW_STAGE}"
        )
    if was.max_seq_len != now.max_seq_len:
        raise _differs("max_seq_len", was.max_seq_len, now.max_seq_len)
    for name in resumed_as(Resume.SAME):
        if getattr(was, name) != getattr(now, name):
            raise _differs(name, getattr(was, name), getattr(now, name))
    if list_hash(saved) != list_hash(current):
        hashes = (list_hash(plan)[:12] or None for plan in (saved, current))
        raise _differs("the hash of row_ids", *hashes)
    if (saved.names, saved.phases) != (current.names, current.phases):
        _check_mixing(saved, current)
    now = replace(now, schedule=was.schedule)  # however it is written now, its phases are those
    return Plan(now, _moved_pins(saved, current), saved.phases, current.row_ids_sha256), cursor


def _as_it_began(settings: Settings, saved: Plan) -> Settings:
    """A resume may name a batch size or a length that the run has come to since it began.

    And a run that was amended to cut conversations still resumes with its original arguments.
    """
    was = saved.settings
    firsts = {
        name: getattr(was, name)
        for name in ("global_batch_size", "seq_len")
        if getattr(settings, name) in {getattr(phase, name) for phase in saved.phases}
    }
    cuts = settings.cut_conversations or was.cut_conversations
    return replace(settings, **firsts, cut_conversations=cuts)


def _format_for(plan: Plan) -> int:
    """1 if release 0.1 would resume it rightly."""
    return 2 if needed_by(plan) else 1


def _too_new(part: str) -> MismatchError:
    return MismatchError(
        f"cannot resume: the state has {part}, which this release does not know. Upgrade tokenreel."
    )


def _check_mixing(saved: Plan, current: Plan) -> None:
    """The two resolve differently. That is fine if the data grew, or the run was amended."""
    was = saved.settings
    now = current.settings
    for name in resumed_as(Resume.MIXING):
        same = getattr(was, name) == getattr(now, name)
        if name == "sources":  # they may have moved, and those that were added may be named
            asked = sorted(named_sources(now))
            same = asked == sorted(named_sources(was)) or saved.names in (current.names, asked)
        if not same:
            raise _differs(name, getattr(was, name), getattr(now, name))


def _moved_pins(saved: Plan, current: Plan) -> tuple[Pin, ...]:
    """Datasets may have moved. The digests, not the names, say whether the data is the same."""
    own = set(named_sources(saved.settings)) & set(current.names)
    homes = {name: SourceRef("", name) for name in own} | named_sources(current.settings)
    return tuple(replace(pin, **homes.get(pin.name, pin.reference)._asdict()) for pin in saved.pins)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, tuple | list) else value


def _differs(name: str, was: object, now: object) -> MismatchError:
    amendable = name in (*resumed_as(Resume.MIXING), "global_batch_size", "seq_len")
    then = ", and then `amend`" if amendable else ""
    was, now = as_written(was), as_written(now)
    return MismatchError(
        f"cannot resume: {name} was {was} in the checkpoint and is {now} now, so the run would "
        f"not go on as it began. Use the saved value, {was}{then}, or start a new run."
    )
