"""Hands a recipe to a builder service, and follows the build to its end."""

import contextlib
import time
from pathlib import Path

import grpc
import msgspec

from tokenreel.builder.progress import Observer, Progress
from tokenreel.builder.recipe import Recipe
from tokenreel.errors import ERRORS, BuildError
from tokenreel.v1 import builder_pb2 as pb
from tokenreel.v1.builder_pb2_grpc import BuilderServiceStub
from tokenreel.wire.replicas import Replicas
from tokenreel.wire.security import Security

_CONNECT_SECONDS = 10
_RESTART_SECONDS = 300


def submit(
    address: str,
    security: Security,
    dataset: str,
    recipe: Recipe,
    base: Path,
    force: bool,
    observer: Observer,
) -> str:
    """The finished build's report. If the service restarts, this waits for it."""
    text = msgspec.json.encode(recipe).decode()
    start = pb.StartBuildRequest(dataset=dataset, recipe=text, base=str(base), force=force)
    get, watch = pb.GetBuildRequest(dataset=dataset), pb.WatchBuildRequest(dataset=dataset)
    noted: set[str] = set()
    service = Replicas(address, lambda connection: BuilderServiceStub(connection.channel), security)
    with contextlib.closing(service):
        token = security.metadata
        build = service.ask(
            lambda stub, left: stub.StartBuild(start, left, token), _CONNECT_SECONDS
        ).build
        while build.status in ("queued", "building"):
            stub = service.ask(
                lambda stub, left: (stub.GetBuild(get, left, token), stub)[1], _RESTART_SECONDS
            )
            try:
                for reply in stub.WatchBuild(watch, metadata=token):
                    build = reply.build
                    for note in build.notes:
                        if note not in noted:
                            noted.add(note)
                            observer.note(note)
                    observer.progress(_progress(build))
            except grpc.RpcError:
                time.sleep(0.1)
    if build.status != "complete":
        raise ERRORS.get(build.error_type, BuildError)(build.error or "the build was cancelled.")
    return build.report


def _progress(build: pb.Build) -> Progress:
    seconds_left = build.seconds_left if build.HasField("seconds_left") else None
    return Progress(build.tokens, build.expected_tokens, build.tokens_per_second, seconds_left)
