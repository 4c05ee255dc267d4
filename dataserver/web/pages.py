"""Routes and renders the pages. Templates escape every value, and show control characters."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

import jinja2

from tokenreel.dataserver.live import Live
from tokenreel.dataserver.plans import Plans
from tokenreel.dataserver.remote_root import RemoteRoot
from tokenreel.dataserver.root import Root
from tokenreel.dataserver.summaries import state_in_words
from tokenreel.dataserver.web.datasets import datasets_page
from tokenreel.dataserver.web.documents import documents_page, quarantine_command
from tokenreel.dataserver.web.step import StepViewer, whole_characters
from tokenreel.errors import NotFoundError, TokenreelError
from tokenreel.stream.plan.history import described
from tokenreel.wire.http import PageRequest, Reply
from tokenreel.wording import amount, printable

Values = dict[str, Any]


class Pages:
    """The web pages. Each method fills in the values for the template of its name."""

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
        self._templates.globals |= {
            "link": lambda path, **query: f"{path}?{urlencode(query)}",
            "state_in_words": state_in_words,
            "described": described,
            "quarantine_command": quarantine_command,
            "whole_characters": whole_characters,
        }
        self._templates.filters |= {"count": "{:,}".format, "short": amount}

    def __call__(self, request: PageRequest) -> Reply:
        name, status = request.path.strip("/") or "datasets", 200
        pages = {f.__name__: f for f in (self.datasets, self.documents, self.runs, self.step)}
        form = dict(request.fields)
        values: Values = {"page": name, "form": form, "error": "", "refresh": False}
        try:
            if name not in pages:
                raise NotFoundError(f"there is no page {request.path}.")
            pages[name](form, values)
        except TokenreelError as error:
            status = 404 if isinstance(error, NotFoundError) else 400
            values["error"] = str(error)
            name = name if values.keys() & {"at", "viewer"} else "base"  # those that have a form
        html = self._templates.get_template(f"{name}.html").render(values)
        return Reply(html, status, "text/html")

    def datasets(self, form: dict[str, str], values: Values) -> None:
        values |= datasets_page(self._catalog, self._root.names())

    def documents(self, form: dict[str, str], values: Values) -> None:
        documents_page(self._catalog.open(form.get("dataset", "")), form, values)

    def runs(self, form: dict[str, str], values: Values) -> None:
        live = self._live()
        values |= {"runs": live.runs(self._plans), "plans": live.plans(), "refresh": True}

    def step(self, form: dict[str, str], values: Values) -> None:
        live = self._live()
        runs = {one.name: one for run in live.runs(self._plans) for one in (run, *run.held_out)}
        values["viewer"] = viewer = StepViewer(self._plans, self._root.names(), runs, live.plans())
        viewer.fill(form, values)


def _visible(value: object) -> object:
    if type(value) is not str:  # markup is a template's own
        return value
    return "\t".join(map(printable, value.replace("\r\n", "\n").split("\t")))
