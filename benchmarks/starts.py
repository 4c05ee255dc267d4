"""What it costs a server to start one more rank of a run, against another commit."""

import contextlib
import itertools
import json
import statistics
import time
from functools import partial

import tokenreel
from benchmarks.measure import Bench, compare, serving
from tests.compat.installed import environment_of
from tokenreel.stream.plan.state import read_state
from tokenreel.v1 import data_pb2 as pb
from tokenreel.wire.channel import connect
from tokenreel.wire.messages import plan_message

_DOCUMENTS = 200_000
_RANKS = 4096
_RANKS_A_ROUND = 9
_BLOCKS = 3  # those that a rank needs for its first few hundred steps


def bench_starts(bench: Bench) -> None:
    root = bench.scratch / "starts"
    corpus = bench.scratch / "short.jsonl"
    texts = (f"Document {i}. " * (1 + i % 7) for i in range(_DOCUMENTS))
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenreel.build(corpus, tokenizer="bytes", out=root / "short", progress=False)
    open_run = partial(tokenreel.Loader, root / "short", seq_len=128, global_batch_size=_RANKS)
    quarantined = open_run()
    quarantined.amend(quarantine=[("default", i) for i in range(0, _DOCUMENTS, 2)])
    bucketed = open_run(layout="documents", bucket_steps=32)
    cases = {
        "The first message, with 100,000 quarantined documents": (quarantined, 1),
        "The first three messages, with bucket_steps=32": (bucketed, _BLOCKS),
    }
    with serving(root, env=environment_of(bench.against)) as theirs, serving(root) as ours:
        for title, (loader, messages) in cases.items():
            plan = plan_message(read_state(loader.state_dict())[0])
            request = pb.StreamBatchesRequest(dataset="short", plan=plan, world_size=_RANKS)
            contenders = {
                name: partial(_start, server.address, request.SerializeToString(), messages)
                for name, server in ((bench.against[:7], theirs), ("now", ours))
            }
            compare(f"{title}, for one more of {_RANKS:,} ranks", "ms", contenders, bench.rounds)


def _start(address: str, request: bytes, messages: int) -> float:
    times = []
    with contextlib.closing(connect(address)) as channel:
        start = channel.unary_stream("/tokenreel.v1.DataService/StreamBatches")
        for rank in range(_RANKS_A_ROUND):
            own = request + pb.StreamBatchesRequest(rank=rank, max_steps=512).SerializeToString()
            started = time.perf_counter()
            call = start(own)
            assert len(list(itertools.islice(call, messages))) == messages
            times.append(time.perf_counter() - started)
            list(call)  # so that the server is idle for the next
    return statistics.median(times) * 1000
