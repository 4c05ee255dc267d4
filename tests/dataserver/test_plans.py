"""A server reads and binds a plan once, for all ranks and questions, and keeps only so many."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import build, make_texts, write_jsonl
from tokenreel import Cursor, Loader, MismatchError
from tokenreel.dataserver.plans import Plans, StreamRequest
from tokenreel.memo import Memo
from tokenreel.store.catalog import Catalog
from tokenreel.stream.plan.state import read_state
from tokenreel.stream.read.stream import ONE_STEP, Request, stream
from tokenreel.stream.select import steps
from tokenreel.stream.select.share import Share
from tokenreel.v1 import data_pb2 as pb
from tokenreel.wire.messages import plan_message

BASE = {"seq_len": 16, "global_batch_size": 8}


def request_for(dataset, **settings):
    plan, _ = read_state(Loader(dataset, **BASE | settings).state_dict())
    return pb.StreamBatchesRequest(dataset=str(dataset), plan=plan_message(plan), rank=1)


def test_streams_and_questions_share_one_binding(mix):
    plans, request = Plans(Catalog()), request_for(mix, weights={"code": 1, "prose": 2})
    fields, data = StreamRequest.parse(request.SerializeToString())
    assert fields == pb.StreamBatchesRequest(dataset=str(mix), rank=1)
    assert plans.read(data) is plans.read(data)
    question = pb.ExplainStepRequest(dataset=str(mix), plan=request.plan)
    by_settings = pb.ExplainStepRequest(dataset=str(mix), settings=request.plan.settings)
    bound = plans.binder.bind(str(mix), plans.read(data).plan)
    assert plans.bound(question) is plans.bound(by_settings) is bound


def test_a_binding_is_not_used_once_the_data_has_changed(tmp_path):
    build(write_jsonl(tmp_path / "a.jsonl", ["a" * 999]), tmp_path / "out")
    plans, request = Plans(Catalog()), request_for(tmp_path / "out")
    plans.bound(request)
    build(write_jsonl(tmp_path / "a.jsonl", ["b" * 999]), tmp_path / "out", force=True)
    with pytest.raises(MismatchError, match="has changed"):
        plans.bound(request)


def test_the_cache_is_bounded_and_keeps_what_is_in_use(tmp_path):
    build(write_jsonl(tmp_path / "a.jsonl", make_texts(9)), tmp_path / "out")
    plans, busy, idle = Plans(Catalog()), *(request_for(tmp_path / "out", seed=s) for s in (1, 2))
    first = plans.bound(busy), plans.bound(idle)
    for seed in range(3, 103):
        plans.bound(request_for(tmp_path / "out", seed=seed))
        assert plans.bound(busy) is first[0]
    assert plans.bound(idle) is not first[1]


def test_a_refused_plan_takes_no_room(mix):
    plans, good, vast = Plans(Catalog()), request_for(mix), request_for(mix)
    vast.plan.pins[0].shards = 10**9
    first = plans.bound(good)
    with pytest.raises(MismatchError):
        plans.bound(vast)
    assert plans.bound(good) is first


def test_ranks_share_the_sorting_of_a_group(mix, monkeypatch):
    plans, sorted_rows, cut = Plans(Catalog()), [], steps.cut
    plan = plans.of(request_for(mix, layout="documents", bucket_steps=4)).plan

    def counting(bound, seed, drawn):
        sorted_rows.extend([len(drawn.ids)] * (len(drawn.ids) == 4 * 8))
        return cut(bound, seed, drawn)

    monkeypatch.setattr(steps, "cut", counting)
    for rank in range(8):
        request = Request(str(mix), plan, Cursor(0, 0, 0), Share(rank, 8), max_steps=12)
        assert len(list(stream(plans.binder, request, lambda: ONE_STEP))) == 12
    assert sorted_rows == [32] * 3


def test_one_thread_makes_a_value_and_a_slow_one_holds_up_no_other():
    memo, made, release = Memo(room=9), [], threading.Event()

    def slowly():
        made.append(release.wait())
        return "slow"

    with ThreadPoolExecutor(8) as threads:
        waiting = [threads.submit(memo.get, "a", slowly, len) for _ in range(8)]
        assert memo.get("b", lambda: "quick", len) == "quick"
        release.set()
    assert ({future.result() for future in waiting}, made) == ({"slow"}, [True])
