"""The plans that requests carry. A run's ranks all send one, which is read and bound once."""

import functools
import hashlib
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from tokenreel.errors import UsageError
from tokenreel.memo import Memo
from tokenreel.store.catalog import Catalog
from tokenreel.stream.bound import Binder, BoundPlan
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.plan.resolve import resolve
from tokenreel.v1 import data_pb2 as pb
from tokenreel.wire import messages
from tokenreel.wire.versions import understood

# Each limit is some 150 MB at most: 75 small plans, or 12 with 100,000 quarantined documents.
_BOUND_ENTRIES = 1_500_000
_MESSAGE_BYTES = 20 * 2**20
_SMALL_PLAN_BYTES = 2**18  # what the smallest counts as
_SHARED_ITEMS = 2**23


class StreamRequest(NamedTuple):
    """A request for a stream, with its plan unparsed: parsing a large one takes 10 ms."""

    fields: pb.StreamBatchesRequest  # all but the plan
    plan: bytes

    @classmethod
    def parse(cls, data: bytes) -> "StreamRequest":
        envelope = _envelope().FromString(data)
        plan = b"".join(envelope.plan)
        envelope.ClearField("plan")
        fields = pb.StreamBatchesRequest.FromString(envelope.SerializeToString())
        return cls(understood(fields, "server"), plan)


class Plans:
    """A server's cache of plans. No result depends on what it holds."""

    def __init__(self, catalog: Catalog) -> None:
        self.binder = Binder(catalog, _BOUND_ENTRIES, _SHARED_ITEMS)
        self._read: Memo[Plan] = Memo(_MESSAGE_BYTES)

    def read(self, data: bytes) -> Plan:
        """The plan in a serialized message."""
        key = hashlib.sha256(data).digest()
        return self._read.get(key, lambda: _parsed(data), lambda _: _SMALL_PLAN_BYTES + len(data))

    def of(self, request: Any) -> Plan:
        """A request's plan, or that of a new run with its settings."""
        if hasattr(request, "settings") and not request.HasField("plan"):
            settings = messages.read_settings(request.settings)
            return resolve(self.binder.catalog, request.dataset, settings)
        return self.read(request.plan.SerializeToString(deterministic=True))

    def bound(self, request: Any) -> BoundPlan:
        return self.binder.bind(request.dataset, self.of(request))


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
