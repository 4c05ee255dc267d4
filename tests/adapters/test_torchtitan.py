"""The dataloader, against torchtitan's own classes."""

import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.adapters.support import let_torchtitan_import
from tokenreel import Loader, UsageError


def dataloader(dataset, rank=0, world_size=1, **options):
    let_torchtitan_import()
    from tokenreel.trainer.adapters.torchtitan import DataLoader

    config = DataLoader.Config(dataset=str(dataset), num_tokens_per_train_step=8 * 48, **options)
    return config.build(
        dp_world_size=world_size,
        dp_rank=rank,
        tokenizer=None,
        max_context_length=48,
        num_tokens_per_microbatch=2 * 48,
    )


@pytest.mark.parametrize("num_mtp_layers", [0, 2])
@pytest.mark.parametrize("layout", ["packed", "documents", "bestfit"])
def test_a_microbatch_is_what_its_own_collator_makes_of_the_same_rows(mix, layout, num_mtp_layers):
    options = {"layout": layout, "document_mask": True, "sources": ["tiny"], "pad_id": 0}
    ours = dataloader(mix, arguments=options, num_mtp_layers=num_mtp_layers, repeat=False)
    from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence
    from torchtitan.components.data.loader import BaseDataLoader

    assert isinstance(ours, BaseDataLoader)
    context = DatasetBuildContext(
        tokenizer=None,
        max_context_length=48,
        num_tokens_per_microbatch=48,
        read_options=None,
        num_mtp_layers=num_mtp_layers,
    )
    collate = TextCollator.Config().build(context=context)
    rows = Loader(
        mix, **options, seq_len=48, global_batch_size=1, shift=True, flatten=True, device="numpy"
    )
    expected = [
        collate(
            [
                TextSequence(
                    input_ids=b["input_ids"][0],
                    labels=b["targets"][0],
                    positions=b["position_ids"][0],
                )
            ]
        )
        for b in rows
    ]
    made = list(ours)
    assert type(made[0]) is type(expected[0])
    for name in ("input", "labels", "positions", "padding_mask"):
        own, theirs = (torch.cat([getattr(m, name) for m in each]) for each in (made, expected))
        torch.testing.assert_close(own[: len(theirs)], theirs)
    for name in ("loss_token_counts", "routing_token_counts"):  # so the rest is only padding
        torch.testing.assert_close(
            *(sum(getattr(m, name) for m in each) for each in (made, expected))
        )
    assert {microbatch.input.shape for microbatch in made} == {(96,)}


def test_a_distributed_checkpoint_resumes_at_another_degree(mix, tmp_path):
    def step_of(ranks):
        some = (itertools.islice(rank, 4 // len(ranks)) for rank in ranks)
        return torch.cat([m.input[~m.padding_mask] for m in itertools.chain(*some)]).tolist()

    before = [dataloader(mix, rank, 2) for rank in range(2)]
    running = list(map(iter, before))
    for _ in range(3):
        step_of(running)
    dcp.save({"dataloader": before[1]}, checkpoint_id=tmp_path, no_dist=True)
    after = [dataloader(mix, rank, 4) for rank in range(4)]
    for rank in after:
        dcp.load({"dataloader": rank}, checkpoint_id=tmp_path, no_dist=True)
    resumed = list(map(iter, after))
    assert [step_of(resumed) for _ in range(20)] == [step_of(running) for _ in range(20)]
    assert Loader(mix, state=tmp_path).step == 3


def test_what_would_go_wrong_silently_is_refused(mix):
    inside = dataloader(mix)
    next(iter(inside))
    with pytest.raises(UsageError, match="same num_tokens_per_train_step"):
        inside.state_dict()
    ramp = dataloader(mix, arguments={"schedule": [{"step": 1, "global_batch_size": 16}]})
    with pytest.raises(UsageError, match="cannot change its global_batch_size"):
        list(itertools.islice(ramp, 5))
    with pytest.raises(UsageError, match="Raise max_num_documents"):
        next(iter(dataloader(mix, max_num_documents=1)))


def test_validation_is_one_pass_over_the_held_out_split(mix):
    validation = dataloader(
        mix, split="validation", repeat=False, arguments={"weights": {"tiny": 1}}
    )
    expected = Loader(mix, seq_len=48, global_batch_size=8, split="validation", shift=True)
    assert sum(m.loss_token_counts for m in validation) == sum(b.loss_tokens for b in expected)
