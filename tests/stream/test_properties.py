"""Every combination of settings, against the slow reference and through a real server."""

import itertools
import json
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenreel
from tests import reference
from tests.support import plainly, rows_of, shards_of
from tokenreel import Loader
from tokenreel.store.catalog import Catalog
from tokenreel.stream.bound import Binder
from tokenreel.stream.inspect.forecast import forecast
from tokenreel.stream.plan.resolve import resolve

NAMES = ["code", "prose", "tiny"]
weights = st.dictionaries(st.sampled_from(NAMES), st.sampled_from([1, 2, 0.3, 7.5]), min_size=1)


@st.composite
def runs(draw, batch_sizes=(1, 4, 7, 24)):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    options = {
        "seq_len": one_of(16, 29, 64),
        "global_batch_size": one_of(*batch_sizes),
        "seed": one_of(0, 1, 2**64 - 1),
        "epoch_end": one_of("partial", "drop", "carry"),
        "layout": one_of("packed", "documents", "bestfit"),
        "shuffle": one_of("full", "block", "window", "rotate", "none"),
        "block_rows": one_of(1, 5, 16),
        "shift": draw(st.booleans()),
        "document_mask": draw(st.booleans()),
        "pad_id": one_of(None, 0),
        "weights": draw(st.none() | weights),
        "on_exhausted": one_of("repeat", "repeat", "renormalize", "stop"),
        "max_passes": one_of(None, None, 2),
    }
    options["flatten"] = options["document_mask"] and draw(st.booleans())
    if options["shuffle"] == "block":
        options["mix_blocks"] = one_of(1, 3)
    if options["layout"] == "documents":
        options |= {
            "crop": one_of(0, 6),
            "bucket_steps": one_of(0, 3),
            "pad_multiple": one_of(1, 8),
        }
    steps = sorted(draw(st.sets(st.integers(1, 12), max_size=2)))
    options["schedule"] = [{"step": step, "weights": draw(weights)} for step in steps]
    if options["epoch_end"] == "drop" and options["weights"]:
        options["weights"] |= {"prose": 1}  # so that an epoch has a whole step
    return options | {"max_steps": 150 // options["global_batch_size"] + 8, "device": "numpy"}


@st.composite
def more_runs(draw, **sizes):
    """Also the options that the reference leaves to tests/stream/test_options.py."""
    options = draw(runs(**sizes))
    unmixed = {"weights": None, "schedule": [], "epoch_end": "partial"}
    listed = st.lists(st.tuples(st.sampled_from(NAMES), st.integers(0, 1)), min_size=1)
    plain = {
        "shuffle": None,
        "mix_blocks": 1,
        "bucket_steps": 0,
        "on_exhausted": "repeat",
        "max_passes": None,
    }
    by_tokens = [] if options["layout"] == "documents" else [{"tokens": 900, "weights": {"a": 1}}]
    extras = [
        {},
        {"max_rows": 30},
        {"weights": None, "temperature": 3},
        unmixed | {"split": "validation"},
        unmixed | plain | {"row_ids": draw(listed)},
        unmixed | {"sources": {"a": "code", "b": "prose"}, "schedule": by_tokens},
    ]
    return options | draw(st.sampled_from(extras))


@settings(max_examples=150)
@given(options=runs())
def test_batches_equal_the_reference(mix, options):
    with Loader(mix, **options) as loader:
        batches, s = list(loader.forever()), loader.settings
    expected = reference.Run(shards_of(mix), s).steps(options["max_steps"])
    assert plainly(batches) == [
        reference.model_inputs([segments for _, _, segments in rows], s)
        | {"step": step, "cursor": (s.seed, epoch, offset), "rows": [row[:2] for row in rows]}
        for step, (epoch, offset, rows) in enumerate(expected)
    ]
    for batch in batches:
        targets = batch["targets"] if s.shift else batch["labels"][:, 1:]
        assert batch.loss_tokens == (targets != -100).sum()


@settings(max_examples=80)
@given(options=more_runs())
def test_remote_equals_embedded(mix, server, options):
    def everything(loader):
        with loader:
            described = loader.info, loader.state_dict(), len(loader), list(loader.row_ids())
            batches = list(loader.forever())
        names = ("lengths", "documents", "window_starts", "crop_offsets", "loss_tokens")
        extras = [np.array(getattr(batch, name)).tolist() for batch in batches for name in names]
        return described, plainly(batches), extras

    assert everything(Loader("mix", server=server, **options)) == everything(Loader(mix, **options))


@settings(max_examples=40)
@given(options=more_runs(batch_sizes=(7, 24)))
def test_restoring_at_every_step_gives_the_rest_of_the_run(mix, options):
    with Loader(mix, **options) as loader, Loader(mix, **options) as other:
        states, batches = [loader.state_dict()], []
        for batch in loader.forever():
            batches += plainly([batch])
            states.append(loader.state_dict())
        for step, state in enumerate(states):
            other.load_state_dict(json.loads(json.dumps(state)))
            assert other.step == step
            assert plainly(other.forever()) == batches[step:]
            assert other.state_dict() == states[-1]


@settings(max_examples=40)
@given(options=more_runs(batch_sizes=(24,)), stop=st.integers(0, 6))
def test_any_world_size_resumes_onto_the_same_global_batches(mix, options, stop):
    def real_rows(batches):
        """Without padding, which depends on a row's neighbours in its batch."""
        for batch in batches:
            shift = options["shift"]
            sizes = np.maximum(batch.lengths - shift, 1)
            ids = batch["input_ids"]
            rows = np.split(ids[0], np.cumsum(sizes)[:-1]) if options["flatten"] else ids
            for name, row, size in zip(rows_of([batch]), rows, sizes, strict=False):
                yield batch.step, name, row[:size].tolist()

    with Loader(mix, **options) as loader:
        list(itertools.islice(loader.forever(), stop))
        state, expected = loader.state_dict(), list(real_rows(loader.forever()))
        end = loader.state_dict()
    for world_size, micro in ((1, 8), (2, 12), (3, 2), (8, 1)):
        ranks = []
        for rank in range(world_size):
            share = {"rank": rank, "world_size": world_size, "micro_batch_size": micro}
            with Loader(mix, **options, **share) as loader:
                loader.load_state_dict(state)
                ranks.append(list(loader.forever()))
                assert loader.state_dict() == end
        assert len({len(batches) for batches in ranks}) == 1
        together = sorted(real_rows(itertools.chain(*ranks)), key=lambda row: row[0])
        assert together == expected


@settings(max_examples=60)
@given(options=runs())
def test_each_row_comes_once_a_pass(mix, options):
    options |= {
        "bucket_steps": 0,
        "epoch_end": "carry",
        "max_steps": 600 // options["global_batch_size"],
    }
    with Loader(mix, **options) as loader:
        rows, s = rows_of(loader.forever()), loader.settings
    for name in loader.sources:
        size = len(reference.cut_rows(shards_of(mix)[name], s.layout, s.seq_len, s.shift))
        ids = [row_id for source, row_id in rows if source == name]
        for first in range(0, len(ids), size):
            one_pass = ids[first : first + size]
            assert len(set(one_pass)) == len(one_pass)
            assert max(one_pass) < size


@settings(max_examples=60)
@given(options=runs())
def test_length_rows_and_listed_ids_are_those_of_the_epoch(mix, options):
    with Loader(mix, **options, micro_batch_size=1) as loader:
        while loader.cursor.epoch < 3:
            epoch = loader.cursor.epoch
            promised = len(loader), loader.epoch_rows, list(loader.row_ids())
            batches = list(loader)
            assert promised == (len(batches), len(rows_of(batches)), rows_of(batches))
            if loader.cursor.epoch == epoch:  # the run has ended
                break


@settings(max_examples=80)
@given(options=runs(batch_sizes=(4, 24)))
def test_a_real_run_agrees_exactly_with_its_forecast(mix, options):
    batches = []
    for rank in range(2):
        with Loader(mix, **options, rank=rank, world_size=2, micro_batch_size=2) as loader:
            batches += [batch for batch in loader.forever() if batch.row_ids[0] >= 0]
    s, catalog = loader.settings, Catalog()
    bound = Binder(catalog).bind(str(mix), resolve(catalog, str(mix), s))
    told = forecast(bound, options["max_steps"], world_size=2, micro_batch_size=2)

    rows, tokens = Counter(), Counter()
    for batch in batches:
        for source, length in zip(batch.sources, batch.lengths.tolist(), strict=True):
            rows[source] += 1
            tokens[source] += max(length - s.shift, 1)
    assert (told.steps, told.rows, told.tokens) == (loader.step, rows.total(), tokens.total())
    assert told.padding_tokens == sum(batch["input_ids"].size for batch in batches) - told.tokens
    in_order = sorted(batches, key=lambda batch: batch.step)
    for name, source in told.sources.items():
        assert (source.rows, source.tokens) == (rows[name], tokens[name])
        if s.epoch_end != "drop":  # dropped rows use a source up too
            size = len(
                tokenreel.open_dataset(mix).rows(
                    name, seq_len=s.seq_len, layout=s.layout, shift=s.shift
                )
            )
            steps = [batch.step for batch in in_order for owner in batch.sources if owner == name]
            assert source.passes == len(steps) / size
            assert source.runs_out_at_step == next(
                iter(steps[size * (s.max_passes or 1) - 1 :]), None
            )
