"""What each page shows. Templates escape every value, and control characters are made visible."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlencode

import jinja2
import numpy as np

from tokenreel.dataserver.plans import Plans
from tokenreel.dataserver.remote_root import RemoteRoot
from tokenreel.dataserver.root import Root
from tokenreel.dataserver.web.lengths import histogram
from tokenreel.errors import NotFoundError, TokenreelError, UsageError
from tokenreel.parsing import parse_mapping
from tokenreel.store.array import TokenArray
from tokenreel.store.finding import find_documents
from tokenreel.store.origins import Wanted
from tokenreel.store.snapshot import Snapshot
from tokenreel.stream.inspect.documents import decoder, describe_documents
from tokenreel.stream.inspect.explain import StepQuery, explain
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.resolve import resolve
from tokenreel.stream.plan.rules import make_settings
from tokenreel.stream.plan.state import read_state
from tokenreel.v1 import data_pb2 as pb
from tokenreel.values import convert
from tokenreel.wire.http import Reply
from tokenreel.wording import amount, printable

Query = Mapping[str, str]
Live = tuple[list[pb.Stream], dict[str, bytes]]  # the open streams, and each run's plan

_DOCUMENTS, _ROWS = 20, 16  # on a page
_PREVIEW_TOKENS, _MOST_TOKENS = 200, 200_000
_FIRST_SETTINGS = "{seq_len: 256, global_batch_size: 8, seed: 0}"


class Pages:
    """The web pages. Each method gives the values for the template of its name."""

    def __init__(self, root: Root | RemoteRoot, plans: Plans, live: Callable[[], Live]) -> None:
        self._root = root
        self._plans = plans
        self._catalog = plans.binder.catalog
        self._live = live
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("tokenreel.dataserver.web"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            finalize=_visible,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals["link"] = lambda path, **query: f"{path}?{urlencode(query)}"
        self._templates.filters |= {"count": "{:,}".format, "short": amount}

    def __call__(self, path: str, query: Query) -> Reply:
        name, status = path.strip("/") or "datasets", 200
        pages = {f.__name__: f for f in (self.datasets, self.documents, self.runs, self.step)}
        values: dict[str, Any] = {"page": name, "query": query, "error": "", "refresh": False}
        try:
            if name not in pages:
                raise NotFoundError(f"there is no page {path}.")
            values |= pages[name](query)
        except TokenreelError as error:
            status = 404 if isinstance(error, NotFoundError) else 400
            values |= {"error": str(error), "names": self._root.names()}
            name = "step" if name == "step" else "base"
        return Reply(
            self._templates.get_template(f"{name}.html").render(values), status, "text/html"
        )

    def datasets(self, query: Query) -> dict[str, Any]:
        found: dict[str, dict[str, Any]] = {}
        for name in self._root.names():
            try:
                found[name] = _summary(self._catalog.open(name))
            except TokenreelError as error:
                found[name] = {"problem": str(error)}
        building = any(
            "info" in held and held["info"].status == "building" for held in found.values()
        )
        return {"datasets": found, "refresh": building}

    def documents(self, query: Query) -> dict[str, Any]:
        snapshot = self._catalog.open(query.get("dataset", ""))
        source, split = query.get("source", min(snapshot.info.sources)), query.get("split", "train")
        array = TokenArray.of(snapshot.split(source, split))
        first, whole = _number(query, "first"), "whole" in query
        numbers = list(range(first, array.documents)[: 1 if whole else _DOCUMENTS])
        if "id" in query:
            found = find_documents(array, [Wanted(query["id"])])
            numbers = found.documents[:_DOCUMENTS].tolist()
        text = decoder(snapshot)
        chosen = np.array(numbers, np.int64)
        shown = []
        for document, start in zip(
            describe_documents(array, source, chosen), array.document_spans(chosen)[0], strict=True
        ):
            length = min(document.tokens, _MOST_TOKENS if whole else _PREVIEW_TOKENS)
            shown.append((document, text.read(array, start, length), length < document.tokens))
        return {
            "at": {"dataset": query["dataset"], "source": source, "split": split},
            "documents": shown,
            "first": first,
            "per_page": 1 if whole else _DOCUMENTS,
            "total": array.documents,
            "note": text.note,
        }

    def runs(self, query: Query) -> dict[str, Any]:
        streams, plans = self._live()
        runs: dict[str, list[pb.Stream]] = {}
        for stream in sorted(streams, key=lambda stream: (stream.run, stream.rank)):
            runs.setdefault(stream.run, []).append(stream)
        return {"runs": runs, "plans": plans, "refresh": True}

    def step(self, query: Query) -> dict[str, Any]:
        names = self._root.names()
        if "dataset" not in query:
            return {"names": names, "query": {"settings": _FIRST_SETTINGS}}
        query = {"settings": "" if "run" in query else _FIRST_SETTINGS, **query}
        plan = self._plan(query)
        numbers = {key: _number(query, key) for key in ("step", "first_row", "world_size")}
        numbers |= {"world_size": numbers["world_size"] or 1, "page_rows": _ROWS}
        bound = self._plans.binder.bind(query["dataset"], plan)
        return {
            "names": names,
            "query": query,
            "found": explain(bound, convert(numbers, StepQuery, "the step")),
            "settings": bound.ordering.settings_at(numbers["step"]),
            "pins": {pin.name: pin for pin in plan.pins},
            "homes": bound.homes,
            "per_page": _ROWS,
        }

    def _plan(self, query: Query) -> Plan:
        if not query["settings"]:
            if not (plan := self._live()[1].get(query.get("run", ""))):
                raise NotFoundError("that run is no longer connected. Paste its saved state here.")
            return self._plans.read(plan).plan
        fields = parse_mapping(query["settings"], "the settings")
        if "plan" not in fields:
            return resolve(self._catalog, query["dataset"], make_settings(fields, {}))
        return read_state(fields)[0]


def _summary(snapshot: Snapshot) -> dict[str, Any]:
    info, build = snapshot.info, snapshot.header.builds[-1]
    arrays = {name: TokenArray.of(snapshot.split(name, "train")) for name in info.sources}
    budgets = {name: splits["train"] for name, splits in build.budgets.items() if "train" in splits}
    return {
        "info": info,
        "build": build,
        "budgets": budgets,
        "arrays": arrays,
        "train_tokens": sum(array.tokens for array in arrays.values()),
        "lengths": {
            name: histogram(array)
            for name, array in arrays.items()
            if array.documents and info.boundaries
        },
    }


def _number(query: Query, key: str) -> int:
    text = query.get(key, "0").replace(",", "").strip()
    if not text.isdecimal() or len(text) > 18:
        raise UsageError(f"{key} is {text!r}. Use a whole number, 0 or more.")
    return int(text)


def _visible(value: object) -> object:
    if type(value) is not str:  # markup is a template's own
        return value
    return "\t".join(map(printable, value.replace("\r\n", "\n").split("\t")))
