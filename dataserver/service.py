"""The DataService handlers. They keep no state for a run, and read data off the event loop."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tokenreel.dataserver.root import Root
from tokenreel.errors import UnavailableError, UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.store.tokenizer import load_tokenizer
from tokenreel.stream.catalog import Catalog
from tokenreel.stream.chunks import POLL_SECONDS, Request, Waiting, stream
from tokenreel.stream.forecast import epoch_rows
from tokenreel.stream.resolve import resolve
from tokenreel.stream.selection import Selector, Share
from tokenreel.v1 import data_pb2 as pb
from tokenreel.v1.data_pb2_grpc import DataServiceServicer, add_DataServiceServicer_to_server
from tokenreel.wire import messages
from tokenreel.wire.serving import serve
from tokenreel.wire.status import answer, reporting

T = TypeVar("T")

_MOST_READABLE_TOKENS = 2**19  # so that GetBatch fits a client's usual 4 MiB limit


def serve_data(root: Path, listen: str, ready: Callable[[str], None]) -> None:
    register = functools.partial(add_DataServiceServicer_to_server, DataService(Root(root)))
    serve(pb.DESCRIPTOR.services_by_name["DataService"].full_name, register, listen, ready)


class DataService(DataServiceServicer):
    def __init__(self, root: Root) -> None:
        self._root, self._catalog = root, Catalog(root.locate)

    async def ListDatasets(
        self, request: pb.ListDatasetsRequest, context: Any
    ) -> pb.ListDatasetsResponse:
        return pb.ListDatasetsResponse(datasets=await answer(context, self._root.names))

    async def DescribeDataset(
        self, request: pb.DescribeDatasetRequest, context: Any
    ) -> pb.DescribeDatasetResponse:
        info = await answer(context, lambda: self._catalog.open(request.dataset).info)
        return pb.DescribeDatasetResponse(dataset=messages.info_message(info))

    async def GetTokenizer(
        self, request: pb.GetTokenizerRequest, context: Any
    ) -> pb.GetTokenizerResponse:
        data = await answer(context, lambda: self._catalog.open(request.dataset).tokenizer_json())
        return pb.GetTokenizerResponse(tokenizer_json=data.decode())

    async def ResolvePlan(
        self, request: pb.ResolvePlanRequest, context: Any
    ) -> pb.ResolvePlanResponse:
        def plan() -> pb.Plan:
            if request.HasField("plan"):
                return messages.plan_message(self._selector(request.dataset, request.plan).plan)
            settings = messages.read_settings(request.settings)
            return messages.plan_message(resolve(self._catalog, request.dataset, settings))

        return pb.ResolvePlanResponse(plan=await answer(context, plan))

    async def StreamBatches(
        self, request: pb.StreamBatchesRequest, context: Any
    ) -> AsyncIterator[pb.StreamBatchesResponse]:
        def replies() -> Iterator[pb.StreamBatchesResponse]:
            plan = messages.read_plan(request.plan)
            cursor, share = _start(request, plan.settings.seed)
            wanted = Request(request.dataset, plan, cursor, share, _max_steps(request))
            yield from map(messages.chunk_message, stream(self._catalog, wanted))

        said = ""
        async with reporting(context):
            async for reply in _each(replies()):
                if not reply.waiting or reply.waiting != said:
                    yield reply
                if said := reply.waiting:
                    await asyncio.sleep(POLL_SECONDS)

    async def GetBatch(self, request: pb.GetBatchRequest, context: Any) -> pb.GetBatchResponse:
        return await answer(context, lambda: self._get_batch(request))

    async def ListRows(
        self, request: pb.ListRowsRequest, context: Any
    ) -> AsyncIterator[pb.ListRowsResponse]:
        def replies() -> Iterator[pb.ListRowsResponse]:
            selector = self._selector(request.dataset, request.plan)
            for sources, ids in epoch_rows(selector, request.epoch, _max_steps(request)):
                yield pb.ListRowsResponse(sources=sources.tolist(), ids=ids.tolist())

        async with reporting(context):
            async for reply in _each(replies()):
                yield reply

    def _selector(self, dataset: str, plan: pb.Plan) -> Selector:
        return Selector(self._catalog, dataset, messages.read_plan(plan))

    def _get_batch(self, request: pb.GetBatchRequest) -> pb.GetBatchResponse:
        snapshot = self._catalog.open(request.dataset)
        settings = messages.read_settings(request.settings)
        cursor, share = _start(request, settings.seed)
        if settings.global_batch_size * settings.width > _MOST_READABLE_TOKENS * share.world_size:
            raise UsageError(
                f"GetBatch gives at most {_MOST_READABLE_TOKENS:,} tokens. Ask for one rank's "
                "part with `rank` and `world_size`, or use StreamBatches."
            )
        plan = resolve(self._catalog, request.dataset, settings)
        chunk = next(stream(self._catalog, Request(request.dataset, plan, cursor, share)), None)
        if chunk is None:
            raise UsageError("the run has ended at this cursor. Use an earlier one.")
        if isinstance(chunk, Waiting):
            raise UnavailableError(f"this step is not built yet: {chunk.reason}. Ask again later.")

        decode = load_tokenizer(snapshot.tokenizer_json()).decode if request.decode else None
        rows = [row.tolist() for row in np.split(chunk.tokens, np.cumsum(chunk.lengths))[:-1]]
        return pb.GetBatchResponse(
            step=chunk.first_step,
            cursor=messages.cursor_message(chunk.cursors[0]),
            next_cursor=messages.cursor_message(chunk.cursors[1]),
            rows=[
                pb.Row(
                    source=plan.pins[source].name,
                    id=row_id,
                    tokens=row,
                    text=decode(row) if decode else "",
                )
                for source, row_id, row in zip(chunk.sources, chunk.ids.tolist(), rows, strict=True)
            ],
        )


def _start(
    request: pb.GetBatchRequest | pb.StreamBatchesRequest, seed: int
) -> tuple[Cursor, Share]:
    cursor = (
        messages.read_cursor(request.cursor) if request.HasField("cursor") else Cursor(seed, 0, 0)
    )
    if seed and cursor.seed != seed:
        raise UsageError(
            f"the settings have seed {seed} and the cursor has seed {cursor.seed}. Make them agree."
        )
    return cursor, Share(request.rank, request.world_size or 1)


def _max_steps(request: pb.StreamBatchesRequest | pb.ListRowsRequest) -> int | None:
    return request.max_steps if request.HasField("max_steps") else None


async def _each(items: Iterator[T]) -> AsyncIterator[T]:
    loop = asyncio.get_running_loop()
    while (item := await loop.run_in_executor(None, next, items, None)) is not None:
        yield item
