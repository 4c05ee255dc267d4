"""The external iterator, against megatron-core's own dataset on the same tokens."""

import itertools
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
from megatron.core import num_microbatches_calculator as calculator
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

from tests.support import EOS, PROJECT, run
from tokenreel import Loader, MismatchError, UsageError
from tokenreel.trainer.adapters.megatron import ExternalIterator

ALONE = {"rank": 0, "world_size": 1}


def args_of(consumed=0, **more):
    sizes = {"seq_length": 32, "micro_batch_size": 2, "global_batch_size": 8}
    return Namespace(**sizes | more, consumed_train_samples=consumed, consumed_valid_samples=8)


def gpt_dataset(mix, folder, **options):
    """Of the source `prose`, with its documents and samples in their own order."""
    run("export", mix, "--format=megatron", "--source=prose", "--out", folder)
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=32,
        blend=([str(folder / "prose-train")], None),
        split="1,0,0",
        tokenizer=SimpleNamespace(eod=EOS, pad=-1, vocab_size=261, unique_identifiers="bytes"),
        path_to_cache=str(folder / "cache"),
        **options,
    )
    builder = BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config)
    return builder.build()[0]


@pytest.mark.parametrize("apart", [False, True])
def test_a_batch_is_what_gpt_dataset_gives(mix, tmp_path, monkeypatch, apart):
    import numpy as np

    class Unshuffled(np.random.RandomState):
        def shuffle(self, values):
            pass

    monkeypatch.setattr(np.random, "RandomState", Unshuffled)
    flags = dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], apart)
    theirs = gpt_dataset(mix, tmp_path, **flags)
    args = args_of(create_attention_mask_in_dataloader=True, reset_attention_mask=apart)
    ours = ExternalIterator(
        mix, args, **ALONE, sources=["prose"], shuffle="none", document_mask=apart
    )
    for first in range(0, len(theirs) - 1, 2):
        expected = torch.utils.data.default_collate([theirs[first], theirs[first + 1]])
        expected["labels"] *= expected["loss_mask"].long()  # it leaves masked labels as they were
        torch.testing.assert_close(next(ours), expected, rtol=0, atol=0)
    assert first > 20


def test_boundaries_for_inter_document_masking(mix):
    args = args_of(dataloader_inter_document_masking=True, seq_length=96)
    batch = next(ExternalIterator(mix, args, **ALONE, layout="bestfit", document_mask=True))
    edges, longest = batch["cu_seqlens"], batch["max_seqlen"]
    assert (edges.shape, edges.dtype, longest.dtype) == ((2, 97), torch.int32, torch.int32)
    for own, positions, most in zip(edges, batch["position_ids"], longest, strict=True):
        lengths = own.diff().tolist()
        assert [place for length in lengths for place in range(length)] == positions.tolist()
        assert most == max(lengths)
    with pytest.raises(UsageError, match="only if both sides do it"):
        ExternalIterator(mix, args_of(), **ALONE, document_mask=True)


@pytest.mark.parametrize("flag", ["eod-mask-loss", "reset-position-ids"])
def test_a_flag_that_would_be_ignored_is_refused(mix, flag):
    with pytest.raises(UsageError, match=f"--{flag} would have no effect"):
        ExternalIterator(mix, args_of(**{flag.replace("-", "_"): True}), **ALONE)


def test_the_documented_provider(mix, monkeypatch):
    monkeypatch.setattr(parallel_state, "get_data_parallel_rank", lambda: 1)
    monkeypatch.setattr(parallel_state, "get_data_parallel_world_size", lambda: 2)
    section = (PROJECT / "docs/frameworks.md").read_text().partition("## Megatron-LM")[2]
    snippet = section.partition("```python")[2].partition("```")[0]
    names = {"get_args": args_of}
    exec(snippet.replace("data/corpus", str(mix)), names)
    train, validation, _ = names["provider"]([0, 0, 0])
    assert next(train)["tokens"].shape == next(validation)["tokens"].shape == (2, 32)


def steps_of(mix, consumed, world_size, sizes, **options):
    """The rows of steps of these sizes, over all ranks."""
    ranks = [
        ExternalIterator(mix, args_of(consumed), rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    return [
        [
            row
            for own in ranks
            for b in itertools.islice(own, size // world_size // 2)
            for row in b["tokens"].tolist()
        ]
        for size in sizes
    ]


@pytest.mark.parametrize("layout", ["packed", "documents"])
def test_it_resumes_from_the_samples_consumed_at_any_size_through_a_ramp_and_epochs(mix, layout):
    options = {"layout": layout, "global_batch_size": 4, "sources": ["tiny"]}
    options["schedule"] = [
        {"step": 3, "global_batch_size": 8},
        {"step": 5, "global_batch_size": 16},
    ]
    sizes = [4] * 3 + [8] * 2 + [16] * 3
    whole = steps_of(mix, 0, 1, sizes, **options)
    assert {len(row) for step in whole for row in step} == {32}
    for step, world_size in ((1, 2), (3, 4), (4, 2), (6, 8)):
        assert steps_of(mix, sum(sizes[:step]), world_size, sizes[step:], **options) == whole[step:]
    with pytest.raises(MismatchError, match="no step of this run starts after 16 samples"):
        steps_of(mix, 16, 1, [], **options)


def test_validation_goes_on_where_it_was_without_the_training_mix(mix):
    validation = ExternalIterator(mix, args_of(80), "validation", **ALONE, weights={"tiny": 1})
    expected = Loader(mix, seq_len=32, global_batch_size=2, split="validation", shift=True)
    expected.seek(step=4)
    assert next(validation)["tokens"].equal(next(iter(expected))["input_ids"])


def test_a_ramp_that_the_loader_was_not_told_of_is_refused(mix):
    batches = ExternalIterator(mix, args_of(), **ALONE)
    calculator.init_num_microbatches_calculator(0, [4, 4, 100], 8, 2, 1)
    try:
        with pytest.raises(
            UsageError, match="takes 2 micro-batches in step 0, and the loader has 4"
        ):
            next(batches)
    finally:
        calculator.destroy_num_microbatches_calculator()
