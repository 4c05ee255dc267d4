"""accelerate, with DDP and with DeepSpeed. `make test-floors` runs these on the oldest too."""

from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState

from tests.adapters.support import llama, on_ranks
from tests.support import rows_of
from tests.trainer.gradients import (
    QUARANTINE,
    RUNS,
    assert_same,
    flat,
    make_model,
    summed_loss,
    trained_alone,
)
from tokenreel import Loader, UsageError
from tokenreel.trainer.adapters.accelerate import attach

BASE = {"seq_len": 24, "global_batch_size": 4, "micro_batch_size": 2}


def train(accelerator, loader, batches=None, change=lambda batch: None):
    batches, model = batches or attach(accelerator, loader), make_model()
    loader.amend(quarantine=QUARANTINE)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    for batch in batches:
        with accelerator.accumulate(model):
            change(batch)
            accelerator.backward(summed_loss(model(batch["input_ids"]), batch) * batch.loss_scale)
            optimizer.step()
            optimizer.zero_grad()
    return flat(model.parameters())


def train_each(folder, mix):
    accelerator = Accelerator(cpu=True)
    results = {
        name: train(accelerator, Loader(mix, **options, micro_batch_size=1))
        for name, options in RUNS.items()
    }
    # accelerate's own context parallelism needs a GPU. So each rank takes half of every row here,
    # and the gradients are averaged over both, as they are there.
    accelerator.state.parallelism_config = SimpleNamespace(tp_size=1, cp_size=2)
    loader = Loader(mix, **RUNS["masked"], micro_batch_size=1)
    batches = attach(accelerator, loader)
    accelerator.state.parallelism_config = None

    def keep_half(batch):
        batch["labels"].chunk(2, dim=1)[accelerator.process_index].fill_(-100)

    return results | {"context": train(accelerator, loader, batches, keep_half)}


def test_two_ranks_get_the_gradient_of_one_process(mix, tmp_path):
    [results, _] = on_ranks(2, train_each, tmp_path, mix)
    assert len(results) == 5
    for name, weights in results.items():
        options = RUNS.get(name, RUNS["masked"])
        assert_same(weights, trained_alone(mix, options, make_model(), quarantine=QUARANTINE))


def train_on_deepspeed(folder, mix):
    import deepspeed.comm.torch

    deepspeed.comm.torch.build_shm_op = lambda: None  # a faster all-reduce, a minute to compile
    PartialState(cpu=True)  # or it would take each process without a GPU to be alone
    plugin = DeepSpeedPlugin(zero_stage=2, gradient_accumulation_steps=2, gradient_clipping=0.0)
    accelerator = Accelerator(deepspeed_plugin=plugin)
    assert accelerator.distributed_type == "DEEPSPEED"
    return train(accelerator, Loader(mix, **RUNS["documents"], micro_batch_size=1))


def test_latest_deepspeed_gets_that_gradient_too(mix, tmp_path):
    [weights, _] = on_ranks(2, train_on_deepspeed, tmp_path, mix, DS_ACCELERATOR="cpu")
    assert_same(weights, trained_alone(mix, RUNS["documents"], make_model(), quarantine=QUARANTINE))


def test_a_count_that_no_step_has_is_refused(mix):
    loader = Loader(mix, seq_len=8, global_batch_size=8, micro_batch_size=2)
    with pytest.raises(UsageError, match="is 2, but step 0 has 4 batches"):
        next(attach(Accelerator(gradient_accumulation_steps=2, cpu=True), loader))


def test_a_prepared_model_loses_its_cache_and_flash_attention_gets_one_row(mix):
    accelerator, model = Accelerator(cpu=True), llama()
    model.config._attn_implementation = "flash_attention_2"
    batches = attach(accelerator, Loader(mix, **BASE, document_mask=True))
    accelerator.prepare(torch.nn.Sequential(model))
    batch = next(batches)
    assert (batch["input_ids"].shape, model.config.use_cache) == ((1, 48), False)
    assert len(rows_of([batch])) == 2
