"""The DataService handlers. They keep no state for a run, and read data off the event loop."""

import asyncio
import contextlib
import functools
import gc
import itertools
import logging
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client.core import Metric

from tokenreel.dataserver.plans import Plans, Received, StreamRequest
from tokenreel.dataserver.readable import answer, get_batch, start_of
from tokenreel.dataserver.remote_root import RemoteRoot
from tokenreel.dataserver.root import Root
from tokenreel.dataserver.sending import Resources, Sender
from tokenreel.dataserver.streams import Streams
from tokenreel.errors import TokenreelError, require
from tokenreel.memo import Memo
from tokenreel.store.catalog import Catalog
from tokenreel.store.ranges.mappings import keep_freed_memory
from tokenreel.stream.inspect.forecast import epoch_rows
from tokenreel.stream.plan.features import needed_by
from tokenreel.stream.read.stream import Request
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import add_DataServiceServicer_to_server
from tokenreel.values import check_name
from tokenreel.wire import messages, metrics
from tokenreel.wire.guard import Call
from tokenreel.wire.http import Pages, Reply
from tokenreel.wire.logs import event
from tokenreel.wire.worker_stats import WorkerStats

# Starting a stream can take minutes of indexing, so it has threads of its own, and never holds up
# the streams that are under way.
_STARTING_THREADS = 64
_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # at the usual 700, thousands of streams cost 7% more
_DESCRIBED_BYTES = 2**20


class DataService:
    """Answers the calls of data.proto from the datasets under one root."""

    name = pb.DESCRIPTOR.services_by_name["DataService"].full_name
    parsers = {"StreamBatches": StreamRequest.parse}

    def __init__(self, root: Root | RemoteRoot, max_streams: int, workers: WorkerStats) -> None:
        keep_freed_memory()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        self._root = root
        self._workers = workers
        self._streams = Streams(max_streams)
        self._catalog = Catalog(root.locate, root.policy)
        self._plans = Plans(self._catalog)
        self._resources = Resources(self._plans.binder, self._streams.__len__)
        self._described: Memo[bytes] = Memo(_DESCRIBED_BYTES)  # every rank asks
        self._loop: asyncio.AbstractEventLoop | None = None
        metrics.inherit(workers.left_behind().get("metrics", []))

    def register(self, server: Any) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_STARTING_THREADS))
        self._loop = asyncio.get_running_loop()
        handlers: Any = self
        add_DataServiceServicer_to_server(handlers, server)

    async def background(self) -> None:
        for beat in itertools.count(1):
            if self._workers.shared:
                self._workers.post(self._streams.described() | {"metrics": metrics.samples()})
            if beat % 20 == 0:
                await asyncio.to_thread(self._catalog.forget_deleted)
            await asyncio.sleep(0.5)

    def page(self, path: str, query: dict[str, str]) -> Reply:
        return self._pages(path, query)

    @functools.cached_property
    def _pages(self) -> Pages:
        from tokenreel.dataserver.web import pages

        def live() -> tuple[list[pb.Stream], dict[str, bytes]]:
            if not self._loop:
                return [], {}
            return asyncio.run_coroutine_threadsafe(self._live(), self._loop).result()

        return pages.Pages(self._root, self._plans, live)

    def metrics(self) -> Iterable[Metric]:
        yield from metrics.added_up(post["metrics"] for post in self._workers.others())
        rows = []
        for name in self._root.names():
            with contextlib.suppress(TokenreelError):
                info = self._catalog.open(name).info
                rows.append((name, info.status, info.tokens))
        text = "Tokens committed, by the status of the dataset's build."
        yield metrics.gauge("tokenreel_dataset_tokens", text, ["dataset", "status"], rows)

    async def ListDatasets(
        self, request: pb.ListDatasetsRequest, call: Call
    ) -> pb.ListDatasetsResponse:
        return pb.ListDatasetsResponse(datasets=await asyncio.to_thread(self._root.names))

    async def DescribeDataset(self, request: pb.DescribeDatasetRequest, call: Call) -> bytes:
        snapshot = await asyncio.to_thread(self._catalog.open, request.dataset)

        def described() -> bytes:
            reply = pb.DescribeDatasetResponse(info=messages.info_message(snapshot.info))
            return reply.SerializeToString()

        return self._described.get(snapshot.version, described, len)

    async def GetTokenizer(
        self, request: pb.GetTokenizerRequest, call: Call
    ) -> pb.GetTokenizerResponse:
        data = await asyncio.to_thread(lambda: self._catalog.open(request.dataset).tokenizer_json())
        return pb.GetTokenizerResponse(tokenizer_json=data.decode(errors="replace"))

    async def ResolvePlan(
        self, request: pb.ResolvePlanRequest, call: Call
    ) -> pb.ResolvePlanResponse:
        named = None
        if request.plan_sha256 and not (named := await self._plans.known(request.plan_sha256)):
            return pb.ResolvePlanResponse(send_plan=True)

        def reply() -> pb.ResolvePlanResponse:
            plan, data = named or self._plans.of(request)
            bound = self._plans.binder.bind(request.dataset, plan)
            if warning := self._root.warning(bound):
                event("slow run", logging.WARNING, dataset=request.dataset, warning=warning)
            reply = pb.ResolvePlanResponse(warning=warning)
            if named:
                return reply
            reply.plan.MergeFromString(data)
            if request.HasField("plan") and plan.growing:
                reply.plan.CopyFrom(messages.with_pins(request.plan, bound.plan.pins))
            return reply

        return await asyncio.to_thread(reply)

    async def StreamBatches(self, request: StreamRequest, call: Call) -> None:
        check_name(request.fields.dataset, "dataset")
        with self._streams.slot():
            received = await asyncio.to_thread(self._plans.read, request.plan)
            async with self._sender(request.fields, received, call) as sender:
                await sender.push()

    async def PullBatches(self, first: pb.PullBatchesRequest, call: Call) -> None:
        check_name(first.stream.dataset, "dataset")
        require(
            first.plan_sha256 and not first.stream.HasField("plan"),
            "the first request names its plan by `plan_sha256` alone. Or use StreamBatches.",
        )
        with self._streams.slot():
            received = await self._plans.named(first.plan_sha256, call)
            async with self._sender(first.stream, received, call) as sender:
                await sender.pull(first.steps)

    @contextlib.asynccontextmanager
    async def _sender(
        self, fields: pb.StreamBatchesRequest, received: Received, call: Call
    ) -> AsyncIterator[Sender]:
        plan = received.plan
        await call.open_reply(needed_by(plan))
        cursor, share = start_of(fields, plan.settings.seed)
        wanted = Request(fields.dataset, plan, cursor, share, _max_steps(fields))
        described = pb.Stream(
            run=fields.run[:64],
            dataset=fields.dataset,
            split=plan.settings.split[:16],
            peer=call.peer(),
            cursor=messages.cursor_message(cursor),
            **share._asdict(),
        )
        with self._streams.metering(described, received.data) as meter:
            yield Sender(self._resources, wanted, fields.message_bytes, meter, call)

    async def GetBatch(self, request: pb.GetBatchRequest, call: Call) -> pb.GetBatchResponse:
        return await asyncio.to_thread(get_batch, self._plans, request)

    async def _answer(self, request: Any, call: Call) -> Any:
        return await asyncio.to_thread(answer, self._plans, request)

    AmendPlan = ExplainStep = LocateDocument = DigestSteps = CountTargets = _answer

    async def ListRows(self, request: pb.ListRowsRequest, call: Call) -> None:
        with self._streams.slot():
            bound = await asyncio.to_thread(self._plans.bound, request)
            blocks = epoch_rows(bound, request.epoch, _max_steps(request))
            while block := await asyncio.to_thread(next, blocks, None):
                sources, ids = (column.tolist() for column in block)
                await call.write(pb.ListRowsResponse(sources=sources, row_ids=ids))

    async def ListStreams(
        self, request: pb.ListStreamsRequest, call: Call
    ) -> pb.ListStreamsResponse:
        return pb.ListStreamsResponse(streams=(await self._live())[0])

    async def _live(self) -> tuple[list[pb.Stream], dict[str, bytes]]:
        """The streams of all workers, and the plan of each run."""
        posts = [self._streams.described(), *await asyncio.to_thread(self._workers.others)]
        streams = [pb.Stream.FromString(stream) for post in posts for stream in post["streams"]]
        return streams, {run: plan for post in posts for run, plan in post["plans"].items()}


def _max_steps(request: pb.StreamBatchesRequest | pb.ListRowsRequest) -> int | None:
    return request.max_steps if request.HasField("max_steps") else None
