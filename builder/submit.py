"""Hands a recipe to a builder service, and follows the build to its end."""

import functools
import time
from pathlib import Path

import grpc
import msgspec

from tokenreel.builder.progress import Observer, Progress
from tokenreel.builder.recipe import Recipe
from tokenreel.errors import ERRORS, BuildError
from tokenreel.v1 import builder_pb2 as pb
from tokenreel.v1.builder_pb2_grpc import BuilderServiceStub
from tokenreel.wire.channel import RETRY_PAUSE, call_patiently, connect
from tokenreel.wire.status import refusal

_CONNECT_SECONDS = 10
_RESTART_SECONDS = 300


def submit(
    address: str, dataset: str, recipe: Recipe, base: Path, force: bool, observer: Observer
) -> str:
    """The finished build's report. If the service restarts, this waits for it."""
    text = msgspec.json.encode(recipe).decode()
    start = pb.StartBuildRequest(dataset=dataset, recipe=text, base=str(base), force=force)
    with connect(address) as channel:
        stub = BuilderServiceStub(channel)
        build = call_patiently(
            functools.partial(stub.StartBuild, start), address, _CONNECT_SECONDS
        ).build
        noted: set[str] = set()
        while build.status in ("queued", "building"):
            try:
                for reply in stub.WatchBuild(pb.WatchBuildRequest(dataset=dataset)):
                    build = reply.build
                    for note in build.notes:
                        if note not in noted:
                            noted.add(note)
                            observer.note(note)
                    observer.progress(_progress(build))
            except grpc.RpcError as error:
                if refused := refusal(error, address):
                    raise refused from None
                time.sleep(RETRY_PAUSE)
                get = pb.GetBuildRequest(dataset=dataset)
                call_patiently(functools.partial(stub.GetBuild, get), address, _RESTART_SECONDS)
    if build.status != "complete":
        raise ERRORS.get(build.error_type, BuildError)(build.error or "the build was cancelled.")
    return build.report


def _progress(build: pb.Build) -> Progress:
    seconds_left = build.seconds_left if build.HasField("seconds_left") else None
    return Progress(build.tokens, build.expected_tokens, build.tokens_per_second, seconds_left)
