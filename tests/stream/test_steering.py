"""Random sequences of amendments, appends, saves and world sizes, against the slow reference."""

import copy
import hashlib
import itertools
import json
import shutil
import struct
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenreel
from tests import reference
from tests.steered import Steered
from tests.support import Service, make_texts, rows_of, shards_of, write_jsonl
from tokenreel import Loader
from tokenreel.store.catalog import Catalog
from tokenreel.stream.bound import Binder
from tokenreel.stream.inspect.forecast import forecast
from tokenreel.stream.plan.state import read_state

STAGES = [{"b": 25, "d": 20}, {"a": 14, "b": 9}, {"b": 5, "c": 16, "d": 12}]


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """Copies of a dataset after each of three builds. `root/data` links to one of them."""
    top, sources = tmp_path_factory.mktemp("stages"), {}
    for number, stage in enumerate(STAGES):
        for name, count in stage.items():
            path = write_jsonl(top / f"{name}{number}.jsonl", make_texts(count, f"{name}{number}"))
            sources.setdefault(name, {"inputs": []})["inputs"].append(path)
        recipe = {"tokenizer": "bytes", "sources": sources, "unit_bytes": 512}
        tokenreel.build(recipe=recipe, out=top / "built", workers=1)
        shutil.copytree(top / "built", top / "root" / f"stage{number}")
    with Service("serve", top / "root") as server:
        yield top / "root", server.address


def show(root, stage):
    (root / "data").unlink(missing_ok=True)
    (root / "data").symlink_to(f"stage{stage}")
    return shards_of(root / f"stage{stage}")


@st.composite
def beginnings(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    options = {
        "seq_len": one_of(16, 29),
        "global_batch_size": one_of(6, 12),
        "seed": one_of(0, 7),
        "epoch_end": one_of("partial", "drop", "carry"),
        "layout": one_of("packed", "documents", "bestfit"),
        "shuffle": one_of("full", "block", "window", "rotate", "none"),
        "block_rows": 5,
        "shift": draw(st.booleans()),
        "document_mask": draw(st.booleans()),
        "weights": one_of(None, {"b": 1, "d": 3}),
        "on_exhausted": one_of("repeat", "repeat", "renormalize", "stop"),
        "max_passes": one_of(None, None, 2),
        "schedule": one_of(
            [],
            [{"step": 2, "global_batch_size": 18}, {"step": 5, "global_batch_size": 6}],
            [{"step": 4, "weights": {"b": 2, "d": 1}}],
        ),
    }
    options["bucket_steps"] = one_of(0, 3) if options["layout"] == "documents" else 0
    return options


class Job:
    """All ranks of a run, and the reference beside them."""

    def __init__(self, stages, options, remote):
        (self.root, server), self.options, self.stage = stages, options, 0
        self.data = show(self.root, 0)
        self.where = (
            {"dataset": "data", "server": server} if remote else {"dataset": self.root / "data"}
        )
        self.ranks, self.seen = [], {}
        self.restart(1)
        self.s = self.ranks[0].settings
        self.expected = Steered(self.data, self.s)

    def restart(self, world_size):
        states = {json.dumps(loader.state_dict()) for loader in self.ranks}
        assert len(states) <= 1
        self.close()
        self.ranks = [
            Loader(**self.where, **self.options, rank=rank, world_size=world_size, device="numpy")
            for rank in range(world_size)
        ]
        for loader, state in itertools.product(self.ranks, states):
            loader.load_state_dict(json.loads(state))

    def close(self):
        for loader in self.ranks:
            loader.close()

    def amend(self, **changes):
        try:
            for loader in self.ranks:
                loader.amend(**changes)
        except tokenreel.UsageError as error:
            if "exhausted sources" not in str(error):
                raise
            tried = copy.deepcopy(self.expected)
            tried.amend(self.data, **changes)
            while tried.group:
                tried.next()
            assert tried.next() is None
            return
        self.expected.amend(self.data, **changes)
        self.expected.pass_skipped()
        assert self.ranks[0].step == self.expected.step

    def train(self):
        step, expected = self.expected.step, self.expected.next()
        batches = [next(loader.forever(), None) for loader in self.ranks]
        if not expected:
            assert batches == [None] * len(batches)
            assert self.ranks[0].finished
            return
        epoch, offset, rows = expected
        assert {(b.step, b.cursor) for b in batches} == {(step, (self.s.seed, epoch, offset))}
        assert rows_of(batches) == [row[:2] for row in rows]
        blanked = [self.blanked(name, segments) for name, _, segments in rows]
        done = 0
        for batch in batches:
            if own := blanked[done : (done := done + len(rows_of([batch])))]:
                inputs = reference.model_inputs(own, self.s)
                for row in inputs["input_ids"]:
                    row[:] = (self.s.pad_id if token == -100 else token for token in row)
                assert {key: value.tolist() for key, value in batch.items()} == inputs
            targets = batch["targets"] if self.s.shift else batch["labels"][:, 1:]
            assert batch.loss_tokens == (targets != -100).sum()
        digest = sum(digest_of(step, row) for row in blanked) % 2**64
        assert sum(batch.digest for batch in batches) % 2**64 == digest
        self.seen[step] = rows, blanked, digest
        self.expected.pass_skipped()
        assert {loader.step for loader in self.ranks} == {self.expected.step}

    def blanked(self, name, segments):
        held = self.expected.quarantined
        return [[-100] * len(s) if (name, s[0].document) in held else s for s in segments]


def digest_of(step, segments):
    tokens = [0xFFFFFFFF if token == -100 else token for token in itertools.chain(*segments)]
    hashed = hashlib.sha256(struct.pack(f"<Q{len(tokens)}I", step, *tokens)).digest()
    return int.from_bytes(hashed[:8], "little")


def act(job, draw):
    action = draw(st.sampled_from(["weights", "grow", "size", "skip", "quarantine", "restart"]))
    loader = job.ranks[0]
    if action == "grow" and job.stage < 2:
        job.stage += 1
        job.data = show(job.root, job.stage)
    if action in ("weights", "grow"):
        names, shares = st.sampled_from(sorted(job.data)), st.sampled_from([1, 2, 0.3])
        job.amend(weights=draw(st.dictionaries(names, shares, min_size=1)))
    elif action == "size":
        job.amend(global_batch_size=draw(st.sampled_from([6, 12, 18])))
    elif action == "skip":
        first = loader.step + draw(st.integers(0, 2))
        steps = range(first, first + draw(st.integers(1, 4)))
        # A skip stays with its rows if the batch size changes first; the reference goes by steps.
        if steps.stop <= loader._position.ordering.ready_steps:
            job.amend(skip=steps)
            while job.expected.step < steps.stop:
                job.train()
    elif action == "quarantine":
        documents = st.tuples(st.sampled_from(["b", "d"]), st.integers(0, 19))
        job.amend(quarantine=draw(st.lists(documents, min_size=1, max_size=6)))
    else:
        job.restart(draw(st.sampled_from([1, 2, 3])))


def check_looking_back(job, draw):
    """With the final state alone, every earlier step is explained, located, digested, forecast."""
    state, seen, steps = job.ranks[0].state_dict(), job.seen, range(job.expected.step)
    with Loader(**job.where, state=state, device="numpy") as loader:
        assert loader.digest(steps) == sum(d for *_, d in seen.values()) % 2**64
        places = {}
        for step in steps:
            told = loader.explain(step, world_size=3)
            assert told.skipped == (step not in seen)
            for row in told.rows:
                for piece in row.pieces:
                    place = step, row.row, row.rank, row.row_id, told.skipped, piece.quarantined
                    place += piece.start, piece.tokens
                    places.setdefault(piece.document, set()).add(place)
            if step in seen:
                assert [
                    (row.source, row.row_id, p.document.number, p.tokens, p.quarantined)
                    for row in told.rows
                    for p in row.pieces
                ] == [
                    (name, row_id, segment[0].document, len(segment), shown[0] == -100)
                    for (name, row_id, segments), blanked in zip(*seen[step][:2], strict=True)
                    for segment, shown in zip(segments, blanked, strict=True)
                ]
        for document in draw(st.lists(st.sampled_from(list(places)), min_size=4, max_size=4)):
            where = {"input": document.input, "line": document.line}
            [found] = loader.locate(**where, steps=steps, world_size=3)
            assert found.document == document
            fields = (tuple(tokenreel.values.plain(place).values()) for place in found.places)
            assert list(fields) == sorted(places[document])
    told = forecast(
        Binder(Catalog()).bind(str(job.root / "data"), read_state(state)[0]), len(steps)
    )
    counts = Counter(name for rows, *_ in seen.values() for name, *_ in rows)
    assert +Counter({name: source.rows for name, source in told.sources.items()}) == counts
    assert told.skipped_steps == len(steps) - len(seen)


@settings(max_examples=40)
@given(options=beginnings(), remote=st.sampled_from([False, False, False, True]), data=st.data())
def test_any_sequence_of_changes_equals_the_reference(stages, options, remote, data):
    job = Job(stages, options, remote)
    try:
        for _ in range(data.draw(st.integers(3, 8))):
            for _ in range(data.draw(st.integers(0, 5))):
                job.train()
            act(job, data.draw)
        for _ in range(6):
            job.train()
        if job.seen:
            check_looking_back(job, data.draw)
    finally:
        job.close()
