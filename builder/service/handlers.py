"""The BuilderService handlers."""

import asyncio
from collections.abc import Iterable
from typing import Any

from prometheus_client.core import Metric

from tokenreel.builder.recipe import make_recipe
from tokenreel.builder.service.jobs import Entry, Jobs
from tokenreel.errors import UsageError
from tokenreel.parsing import parse_mapping
from tokenreel.v1 import builder_pb2 as pb
from tokenreel.v1.builder_pb2_grpc import add_BuilderServiceServicer_to_server
from tokenreel.values import plain
from tokenreel.wire import metrics
from tokenreel.wire.http import PageRequest, Reply
from tokenreel.wire.serving import SetHealth

_WATCH_SECONDS = 0.1
_LONGEST_RECIPE = 2**22


class BuilderService:
    name = pb.DESCRIPTOR.services_by_name["BuilderService"].full_name
    parsers: dict[str, Any] = {}

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def register(self, server: Any) -> None:
        handlers: Any = self
        add_BuilderServiceServicer_to_server(handlers, server)

    async def background(self, set_health: SetHealth) -> None:
        self._jobs.begin()

    def page(self, request: PageRequest) -> Reply:
        return Reply("Ask for /metrics. A data server has the web page.", 404)

    def metrics(self) -> Iterable[Metric]:
        yield from metrics.added_up([])
        for field, text in (
            ("tokens", "Tokens committed."),
            ("expected_tokens", "An estimate of the finished dataset's tokens."),
            ("seconds_left", "An estimate of the time left."),
        ):
            rows = (
                (e.dataset, e.status, getattr(e.progress, field) or 0) for e in self._jobs.all()
            )
            yield metrics.gauge(f"tokenreel_build_{field}", text, ["dataset", "status"], rows)

    async def StartBuild(
        self, request: pb.StartBuildRequest, context: Any
    ) -> pb.StartBuildResponse:
        def start() -> Entry:
            if len(request.recipe) > _LONGEST_RECIPE:
                raise UsageError("the recipe is over 4 MiB. Name folders or globs, not each file.")
            recipe = make_recipe(parse_mapping(request.recipe, "the recipe"), {}, "the recipe")
            return self._jobs.start(request.dataset, recipe, request.base, request.force)

        return pb.StartBuildResponse(build=_message(await asyncio.to_thread(start)))

    async def GetBuild(self, request: pb.GetBuildRequest, context: Any) -> pb.GetBuildResponse:
        return pb.GetBuildResponse(build=_message(self._jobs.get(request.dataset)))

    async def ListBuilds(
        self, request: pb.ListBuildsRequest, context: Any
    ) -> pb.ListBuildsResponse:
        return pb.ListBuildsResponse(builds=map(_message, self._jobs.all()))

    async def WatchBuild(self, request: pb.WatchBuildRequest, context: Any) -> None:
        sent = None
        while True:
            if (entry := self._jobs.get(request.dataset)) != sent:
                await context.write(pb.WatchBuildResponse(build=_message(sent := entry)))
            if not entry.active:
                return
            await asyncio.sleep(_WATCH_SECONDS)

    async def CancelBuild(
        self, request: pb.CancelBuildRequest, context: Any
    ) -> pb.CancelBuildResponse:
        entry = await asyncio.to_thread(self._jobs.cancel, request.dataset)
        return pb.CancelBuildResponse(build=_message(entry))


def _message(entry: Entry) -> pb.Build:
    keys = ("dataset", "status", "error", "error_type", "notes", "report")
    return pb.Build(**{key: getattr(entry, key) for key in keys}, **plain(entry.progress))
