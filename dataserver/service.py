"""The DataService handlers. They keep no state for a run, and read data off the event loop."""

import asyncio
import contextlib
import functools
import gc
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, TypeVar

from prometheus_client.core import Metric

from tokenreel.dataserver.health import Health
from tokenreel.dataserver.live import Live, run_metrics
from tokenreel.dataserver.plans import Plans, Received, StreamRequest
from tokenreel.dataserver.readable import answer, get_batch, start_of
from tokenreel.dataserver.remote_root import RemoteRoot
from tokenreel.dataserver.root import Root
from tokenreel.dataserver.runs import Runs
from tokenreel.dataserver.sending import Resources, Sender
from tokenreel.dataserver.streams import Streams
from tokenreel.dataserver.work import Work
from tokenreel.errors import TokenreelError, require
from tokenreel.memo import Memo
from tokenreel.store.beats import current_info
from tokenreel.store.catalog import Catalog
from tokenreel.store.ranges.mappings import keep_freed_memory
from tokenreel.stream.inspect.forecast import epoch_rows
from tokenreel.stream.plan.features import needed_by
from tokenreel.stream.read.stream import Request
from tokenreel.stream.read.warnings import warning
from tokenreel.threads import Threads
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import add_DataServiceServicer_to_server
from tokenreel.values import check_name
from tokenreel.wire import messages, metrics
from tokenreel.wire.guard import Call
from tokenreel.wire.http import PageRequest, Pages, Reply
from tokenreel.wire.logs import event
from tokenreel.wire.serving import SetHealth
from tokenreel.wire.worker_stats import WorkerStats

T = TypeVar("T")

_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # at the usual 700, thousands of streams cost 7% more
_DESCRIBED_BYTES = 2**20
_SCRAPE_SECONDS = 3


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
        self._runs = Runs()
        self._catalog = Catalog(root.locate, root.policy)
        self._plans = Plans(self._catalog)
        self._work = Work(root.reading_threads)
        self._resources = Resources(self._plans.binder, self._work, self._streams.__len__)
        self._described: Memo[bytes] = Memo(_DESCRIBED_BYTES)  # every rank asks
        self._loop: asyncio.AbstractEventLoop | None = None
        metrics.inherit(workers.left_behind().get("metrics", []))

    def register(self, server: Any) -> None:
        self._loop = asyncio.get_running_loop()
        handlers: Any = self
        add_DataServiceServicer_to_server(handlers, server)

    async def background(self, set_health: SetHealth) -> None:
        health = Health(set_health)
        sweeper = Threads(1)
        for beat in itertools.count(1):
            others = []
            if self._workers.shared:
                own = {"metrics": metrics.samples(), "stuck": bool(health.stuck)}
                self._workers.post(self._own_post() | own)
                others = await asyncio.to_thread(self._workers.others)
            await health.look(any(post["stuck"] for post in others))
            if beat % 20 == 0 and not health.stuck:
                sweeper.submit(self._catalog.forget_deleted)
            await asyncio.sleep(0.5)

    def page(self, request: PageRequest) -> Reply:
        return self._pages(request)

    @functools.cached_property
    def _pages(self) -> Pages:
        from tokenreel.dataserver.web import pages

        return pages.Pages(self._root, self._plans, self._live_from_thread)

    def metrics(self) -> Iterable[Metric]:
        yield from metrics.added_up(post["metrics"] for post in self._workers.others())
        rows = (
            asyncio.run_coroutine_threadsafe(self._sizes(), self._loop).result()
            if self._loop
            else []
        )
        text = "Tokens committed, by the status of the dataset's build."
        yield metrics.gauge("tokenreel_dataset_tokens", text, ["dataset", "status"], rows)
        yield from run_metrics(self._live_from_thread().runs(self._plans))

    async def _sizes(self) -> list[tuple[str, str, int]]:
        """The status and tokens of each dataset that can be opened without delay."""
        rows = []

        async def add(name: str) -> None:
            with contextlib.suppress(TokenreelError):
                info = await self._work.run(name, lambda: current_info(self._catalog.open(name)))
                rows.append((name, info.status, info.tokens))

        with contextlib.suppress(TokenreelError, TimeoutError):
            async with asyncio.timeout(_SCRAPE_SECONDS):
                await asyncio.gather(*map(add, await self._work.run("", self._root.names)))
        return sorted(rows)

    async def _run(self, request: Any, call: Call, work: Callable[[], T]) -> T:
        """The blocking part of a call about a dataset."""
        return await self._work.run(request.dataset, work, call.say_working)

    async def ListDatasets(
        self, request: pb.ListDatasetsRequest, call: Call
    ) -> pb.ListDatasetsResponse:
        return pb.ListDatasetsResponse(datasets=await self._work.run("", self._root.names))

    async def DescribeDataset(self, request: pb.DescribeDatasetRequest, call: Call) -> bytes:
        snapshot = await self._run(request, call, lambda: self._catalog.open(request.dataset))

        def described() -> bytes:
            reply = pb.DescribeDatasetResponse(info=messages.info_message(current_info(snapshot)))
            return reply.SerializeToString()

        if snapshot.header.status == "building":  # its builder may die with no change to it
            return await self._run(request, call, described)
        return self._described.get(snapshot.version, described, len)

    async def GetTokenizer(
        self, request: pb.GetTokenizerRequest, call: Call
    ) -> pb.GetTokenizerResponse:
        data = await self._run(
            request, call, lambda: self._catalog.open(request.dataset).tokenizer_json()
        )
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
            if not request.HasField("settings"):
                bound.check_conversations()
            reply = pb.ResolvePlanResponse(warning=warning(bound))
            if reply.warning:
                _log_once(request.dataset, reply.warning)
            if named:
                return reply
            reply.plan.MergeFromString(data)
            if request.HasField("plan") and plan.growing:
                reply.plan.CopyFrom(messages.with_pins(request.plan, bound.plan.pins))
            return reply

        return await self._run(request, call, reply)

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
        return await self._run(request, call, lambda: get_batch(self._plans, request))

    async def _answer(self, request: Any, call: Call) -> Any:
        return await self._run(request, call, lambda: answer(self._plans, request))

    AmendPlan = ExplainStep = LocateDocument = DigestSteps = CountTargets = ForecastRun = _answer

    async def ListRows(self, request: pb.ListRowsRequest, call: Call) -> None:
        with self._streams.slot():
            bound = await self._run(request, call, lambda: self._plans.bound(request))
            blocks = epoch_rows(bound, request.epoch, _max_steps(request))
            while block := await self._run(request, call, lambda: next(blocks, None)):
                sources, ids = (column.tolist() for column in block)
                await call.write(pb.ListRowsResponse(sources=sources, row_ids=ids))

    async def ListStreams(
        self, request: pb.ListStreamsRequest, call: Call
    ) -> pb.ListStreamsResponse:
        return pb.ListStreamsResponse(streams=(await self._live()).streams())

    async def ReportProgress(
        self, request: pb.ReportProgressRequest, call: Call
    ) -> pb.ReportProgressResponse:
        return pb.ReportProgressResponse(send_plan=self._runs.note(request, call.peer()))

    async def ListRuns(self, request: pb.ListRunsRequest, call: Call) -> pb.ListRunsResponse:
        live = await self._live()
        return pb.ListRunsResponse(runs=await asyncio.to_thread(live.runs, self._plans))

    def _own_post(self) -> dict[str, Any]:
        return self._streams.described() | {"runs": self._runs.described()}

    async def _live(self) -> Live:
        return Live([self._own_post(), *await asyncio.to_thread(self._workers.others)])

    def _live_from_thread(self) -> Live:
        if not self._loop:
            return Live([])
        return asyncio.run_coroutine_threadsafe(self._live(), self._loop).result()


@functools.lru_cache(maxsize=64)
def _log_once(dataset: str, warning: str) -> None:
    event("plan warning", logging.WARNING, dataset=dataset, warning=warning)


def _max_steps(request: pb.StreamBatchesRequest | pb.ListRowsRequest) -> int | None:
    return request.max_steps if request.HasField("max_steps") else None
