"""The BuilderService handlers."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable
from typing import Any

from tokenreel.builder.jobs import Entry, Jobs
from tokenreel.builder.recipe import make_recipe
from tokenreel.v1 import builder_pb2 as pb
from tokenreel.v1.builder_pb2_grpc import (
    BuilderServiceServicer,
    add_BuilderServiceServicer_to_server,
)
from tokenreel.values import parse_mapping, plain
from tokenreel.wire.serving import serve
from tokenreel.wire.status import answer, reporting

_WATCH_SECONDS = 0.1


def serve_builds(jobs: Jobs, listen: str, ready: Callable[[str], None]) -> None:
    def begin(address: str) -> None:
        jobs.begin()
        ready(address)

    register = functools.partial(add_BuilderServiceServicer_to_server, BuilderService(jobs))
    try:
        serve(pb.DESCRIPTOR.services_by_name["BuilderService"].full_name, register, listen, begin)
    finally:
        jobs.close()


class BuilderService(BuilderServiceServicer):
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    async def StartBuild(
        self, request: pb.StartBuildRequest, context: Any
    ) -> pb.StartBuildResponse:
        def start() -> Entry:
            recipe = make_recipe(parse_mapping(request.recipe, "the recipe"), {}, "the recipe")
            return self._jobs.start(request.dataset, recipe, request.base, request.force)

        return pb.StartBuildResponse(build=_message(await answer(context, start)))

    async def GetBuild(self, request: pb.GetBuildRequest, context: Any) -> pb.GetBuildResponse:
        async with reporting(context):
            return pb.GetBuildResponse(build=_message(self._jobs.get(request.dataset)))

    async def ListBuilds(
        self, request: pb.ListBuildsRequest, context: Any
    ) -> pb.ListBuildsResponse:
        return pb.ListBuildsResponse(builds=map(_message, self._jobs.all()))

    async def WatchBuild(
        self, request: pb.WatchBuildRequest, context: Any
    ) -> AsyncIterator[pb.WatchBuildResponse]:
        sent = None
        async with reporting(context):
            while True:
                if (entry := self._jobs.get(request.dataset)) != sent:
                    yield pb.WatchBuildResponse(build=_message(sent := entry))
                if not entry.active:
                    return
                await asyncio.sleep(_WATCH_SECONDS)

    async def CancelBuild(
        self, request: pb.CancelBuildRequest, context: Any
    ) -> pb.CancelBuildResponse:
        entry = await answer(context, lambda: self._jobs.cancel(request.dataset))
        return pb.CancelBuildResponse(build=_message(entry))


def _message(entry: Entry) -> pb.Build:
    keys = ("dataset", "status", "error", "error_type", "notes", "report")
    return pb.Build(**{key: getattr(entry, key) for key in keys}, **plain(entry.progress))
