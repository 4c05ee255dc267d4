"""The plans that requests carry. A run's ranks all send one, which is read and bound once."""

import asyncio
import contextlib
import functools
import hashlib
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from tokenreel.errors import TokenreelError, UsageError, require
from tokenreel.memo import Memo
from tokenreel.store.catalog import Catalog
from tokenreel.stream.bound import Binder, BoundPlan
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.resolve import resolve
from tokenreel.stream.plan.sources import SourceRef
from tokenreel.v1 import data_pb2 as pb
from tokenreel.wire import messages
from tokenreel.wire.batches import SEND_PLAN
from tokenreel.wire.guard import Call
from tokenreel.wire.versions import understood

# Each limit is some 150 MB at most: 75 small plans, or 12 with 100,000 quarantined documents.
_BOUND_ENTRIES = 1_500_000
_MESSAGE_BYTES = 20 * 2**20
_SMALL_PLAN_BYTES = 2**18  # what the smallest counts as
_SHARED_ITEMS = 2**23
_PATIENCE = 3  # seconds of waiting for a plan that another client is sending
_POLL_SECONDS = 0.1


class StreamRequest(NamedTuple):
    """A request for a stream, with its plan unparsed: parsing a large one takes 10 ms."""

    fields: pb.StreamBatchesRequest  # all but the plan
    plan: bytes

    @classmethod
    def parse(cls, data: bytes) -> "StreamRequest":
        envelope = _envelope().FromString(data)
        plan = _interned(b"".join(envelope.plan))
        envelope.ClearField("plan")
        fields = pb.StreamBatchesRequest.FromString(envelope.SerializeToString())
        return cls(understood(fields, "server"), plan)


class Received(NamedTuple):
    """A plan, and its serialized message."""

    plan: Plan
    data: bytes


class Plans:
    """A server's cache of plans. No result depends on what it holds."""

    def __init__(self, catalog: Catalog) -> None:
        self.binder = Binder(catalog, _BOUND_ENTRIES, _SHARED_ITEMS)
        self._read: Memo[Received] = Memo(_MESSAGE_BYTES)
        self._resolved: Memo[Received] = Memo(_MESSAGE_BYTES)
        self._coming: set[bytes] = set()  # the hashes of plans that were lately asked for

    def read(self, data: bytes) -> Received:
        """The plan in a serialized message."""
        key = hashlib.sha256(data).digest()
        return self._read.get(key, lambda: Received(_parsed(data), data), _weight)

    async def known(self, sha256: bytes) -> Received | None:
        """The plan with this hash, or None if the caller is to ask its client for that.

        Of the ranks that want an unknown one, only the first is asked, unless it is slow to answer.
        """
        if sha256 in self._coming:
            while sha256 in self._coming and not self._read.peek(sha256):
                await asyncio.sleep(_POLL_SECONDS)
        elif not self._read.peek(sha256):
            self._coming.add(sha256)
            asyncio.get_running_loop().call_later(_PATIENCE, self._coming.remove, sha256)
        return self._read.peek(sha256)

    async def named(self, sha256: bytes, call: Call) -> Received:
        """A stream's plan, which is asked for on that stream if it is not known."""
        if known := await self.known(sha256):
            return known
        await call.write(SEND_PLAN)
        data = getattr(await call.read(), "plan", b"")
        require(
            hashlib.sha256(data).digest() == sha256,
            "the request after `send_plan` must have the `plan` that `plan_sha256` names.",
        )
        return await asyncio.to_thread(self.read, _interned(data))

    def of(self, request: Any) -> Received:
        """A request's plan, or that of a new run with its settings."""
        if hasattr(request, "settings") and not request.HasField("plan"):
            return self._new_run(request.dataset, request.settings)
        return self.read(request.plan.SerializeToString(deterministic=True))

    def bound(self, request: Any) -> BoundPlan:
        return self.binder.bind(request.dataset, self.of(request).plan)

    def _new_run(self, dataset: str, message: pb.Settings) -> Received:
        """Every rank asks for this, and a long schedule takes a tenth of a second."""
        catalog = self.binder.catalog
        data = message.SerializeToString(deterministic=True)
        versions = [catalog.open(dataset).version]
        for spelled in message.sources.values():
            with contextlib.suppress(TokenreelError):  # resolving says why, if it is needed
                versions.append(catalog.open(SourceRef.parse(spelled).dataset or dataset).version)

        def resolved() -> Received:
            plan = resolve(catalog, dataset, messages.read_settings(message))
            return Received(plan, messages.plan_message(plan).SerializeToString(deterministic=True))

        key = dataset, hashlib.sha256(data).digest(), frozenset(versions)
        return self._resolved.get(key, resolved, _weight)


def _weight(received: Received) -> int:
    return _SMALL_PLAN_BYTES + len(received.data)


@functools.lru_cache(maxsize=2)
def _interned(data: bytes) -> bytes:
    """So that the ranks that start together hold one copy."""
    return data


def _parsed(data: bytes) -> Plan:
    try:
        return messages.read_plan(understood(pb.Plan.FromString(data), "server"))
    except DecodeError:
        raise UsageError("the request's plan is not a Plan. Check the client's proto.") from None


@functools.cache
def _envelope() -> Any:
    """A message type that knows only the plan of a StreamBatchesRequest, and that as bytes."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="envelope.proto")
    file.message_type.add(name="Envelope").field.add(
        name="plan",
        number=pb.StreamBatchesRequest.PLAN_FIELD_NUMBER,
        type=field.TYPE_BYTES,
        label=field.LABEL_REPEATED,
    )
    return message_factory.GetMessages([file])["Envelope"]
