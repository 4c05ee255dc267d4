"""The step viewer. It shows only a run that the user has named, uploaded or described."""

import json
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tokenreel.dataserver.plans import Plans
from tokenreel.dataserver.web.documents import field_values
from tokenreel.dataserver.web.forms import whole_number
from tokenreel.errors import MismatchError, NotFoundError, TokenreelError, UsageError, require
from tokenreel.order.timeline import Cursor
from tokenreel.parsing import parse_mapping
from tokenreel.store.parts import Part
from tokenreel.stream.bound import BoundPlan
from tokenreel.stream.inspect.explain import Explanation, Piece, StepQuery, explain
from tokenreel.stream.plan.history import history
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.resolve import resolve
from tokenreel.stream.plan.rules import make_settings
from tokenreel.stream.plan.state import read_state, states_in
from tokenreel.stream.settings import MAX_BATCH_ROWS
from tokenreel.v1 import data_pb2 as pb

_ROWS = 16  # on a page
_MOST_TRIED = 50  # other datasets, to find the one that a state is of


class _Chosen(NamedTuple):
    """The run to show."""

    title: str
    dataset: str
    plan: Plan
    reached: int | Cursor | None = None  # where it has got to, if it has begun
    world_size: int = 0  # if that is known


class StepViewer(NamedTuple):
    """What the page draws on."""

    plans: Plans
    datasets: list[str]
    runs: dict[str, pb.Run]
    run_plans: dict[str, bytes]

    def fill(self, form: dict[str, str], values: dict[str, Any]) -> None:
        """`form` is changed to what the next request is to send."""
        go_step, _, go_row = form.get("go", "").partition(":")  # a button for a step, or rows
        if go_step and form.get("step"):
            form["step"] = go_step
        if not (chosen := self._chosen(form)):
            return
        form["dataset"] = chosen.dataset
        step = whole_number(go_step or form.get("step", ""), "Step")
        world_size = whole_number(form.get("world_size", ""), "World size", 1) or chosen.world_size
        require(world_size <= MAX_BATCH_ROWS, f"“World size” can be at most {MAX_BATCH_ROWS:,}.")
        bound = self._bound(chosen)
        reached = chosen.reached
        if isinstance(reached, Cursor):
            reached = bound.ordering.step_at(reached)
        if step is None:
            delivered = list(bound.ordering.timeline.delivered(range(reached or 0)))
            step = delivered[-1][-1] if delivered else 0
        first_row = whole_number(go_row, "row") or 0
        query = StepQuery(
            step=step, world_size=world_size or 1, first_row=first_row, page_rows=_ROWS
        )
        found = explain(bound, query)
        values |= {
            "title": chosen.title,
            "found": found,
            "to_come": reached is not None and step >= reached,
            "has_ranks": world_size > 0,
            "settings": bound.ordering.settings_at(step),
            "history": history(bound.ordering),
            "pins": {pin.name: pin for pin in chosen.plan.pins},
            "homes": bound.homes,
            "bounded": {
                p.name for p in chosen.plan.pins if bound.snapshots[p.dataset].info.boundaries
            },
            "fields": _fields(bound, found),
            "per_page": _ROWS,
        }

    def _chosen(self, form: dict[str, str]) -> _Chosen | None:
        """A new file replaces any other choice, and any other choice replaces an earlier file."""
        if form.get("file.name"):
            form |= {"run": "", "settings": "", "state": form["file"], "name": form["file.name"]}
        settings = form.get("settings", "").strip()
        require(
            not (form.get("run") and settings),
            "both “Run” and “Settings” are filled in. Empty one of them.",
        )
        if form.get("run") or settings:
            form["state"] = ""
        if run := form.get("run"):
            return self._live(run)
        if not (settings or form.get("state")):
            require(
                "step" not in form, "choose a “Run”, upload a “State file”, or give “Settings”."
            )
            return None
        require(form.get("dataset"), "choose the run's “Dataset”.")
        if settings:
            return self._typed(form["dataset"], settings)
        text, form["state"] = form["state"], ""
        try:
            content = json.loads(text)
        except (ValueError, RecursionError):
            content = None
        name = form.get("name", "")
        chosen = _saved(form["dataset"], content, f"“State file” {name}", f"the state in {name}")
        form["state"] = json.dumps(next(states_in(content)))
        return chosen

    def _live(self, name: str) -> _Chosen:
        if name not in self.runs or name not in self.run_plans:
            raise NotFoundError(f"this server no longer knows run {name}. Upload its “State file”.")
        run = self.runs[name]
        plan = self.plans.read(self.run_plans[name]).plan
        return _Chosen(f"run {name}", run.dataset, plan, run.step, run.world_size)

    def _typed(self, dataset: str, text: str) -> _Chosen:
        fields = parse_mapping(text, "“Settings”")
        if "plan" in fields:
            return _saved(dataset, fields, "“Settings”", "the state above")
        try:
            settings = make_settings(fields, {})
        except UsageError as error:
            raise UsageError(f"“Settings”: {str(error).removeprefix('settings: ')}") from None
        plan = resolve(self.plans.binder.catalog, dataset, settings)
        return _Chosen("a new run with the settings above", dataset, plan)

    def _bound(self, chosen: _Chosen) -> BoundPlan:
        try:
            return self.plans.binder.bind(chosen.dataset, chosen.plan)
        except MismatchError as error:
            if other := next(
                filter(lambda n: self._fits(n, chosen), self.datasets[:_MOST_TRIED]), ""
            ):
                raise MismatchError(
                    f"“Dataset” is {chosen.dataset}, and this run read {other}. Choose that."
                ) from None
            raise MismatchError(
                f"this run did not read the “Dataset” {chosen.dataset} as it is now, nor another "
                f"of this server's. If it is the right one, then {error}"
            ) from None

    def _fits(self, dataset: str, chosen: _Chosen) -> bool:
        try:
            self.plans.binder.bind(dataset, chosen.plan)
        except TokenreelError:
            return False
        return True


def _saved(dataset: str, content: object, label: str, title: str) -> _Chosen:
    states = list(states_in(content))
    require(
        len(states) == 1,
        f"{label} holds {len(states) or 'no'} loader states as JSON. Give one Loader.state_dict().",
    )
    try:
        plan, cursor = read_state(states[0])
    except UsageError:
        raise UsageError(f"the state in {label} is damaged. Give it as it was saved.") from None
    return _Chosen(title, dataset, plan, cursor)


def _fields(bound: BoundPlan, found: Explanation) -> dict[tuple[str, int], dict[str, Any]]:
    """Those of each document shown, by its source and number."""
    fields: dict[tuple[str, int], dict[str, Any]] = {}
    documents = [piece.document for row in found.rows for piece in row.pieces]
    for pin, array, _ in bound.sources:
        if numbers := sorted({one.number for one in documents if one.source == pin.name}):
            values = field_values(bound.snapshots[pin.dataset], array, np.array(numbers, np.int64))
            fields |= {(pin.name, n): own for n, own in zip(numbers, values, strict=True)}
    return fields


def whole_characters(piece: Piece) -> list[Part]:
    """Its text, with an ellipsis for any character that the row has only a part of."""
    parts = list(piece.parts)
    if piece.start and parts[0].text.startswith("\ufffd"):
        parts[0] = replace(parts[0], text="…" + parts[0].text.lstrip("\ufffd"))
    if piece.start + piece.tokens < piece.document.tokens and parts[-1].text.endswith("\ufffd"):
        parts[-1] = replace(parts[-1], text=parts[-1].text.rstrip("\ufffd") + "…")
    return parts
