"""Each adapter across a change of length."""

import itertools

import jax
import lightning
import pytest
import torch
import transformers

from tests.adapters.support import QUIET, llama
from tests.adapters.test_megatron import ALONE, args_of
from tests.adapters.test_torchtitan import dataloader
from tokenreel import Loader, UsageError
from tokenreel.trainer.adapters.jax import ShardedLoader
from tokenreel.trainer.adapters.megatron import ExternalIterator

CHANGE = {"max_seq_len": 96, "schedule": [{"step": 2, "seq_len": 96, "global_batch_size": 4}]}
RUN = CHANGE | {"seq_len": 48, "global_batch_size": 8}


def expected(mix, **options):
    loader = Loader(mix, **RUN, **{"micro_batch_size": 2, "max_steps": 4} | options)
    return [batch["input_ids"].tolist() for batch in loader.forever()]


def test_trainer_accelerate_and_lightning_follow_it(mix, tmp_path):
    import accelerate

    from tokenreel.trainer.adapters.accelerate import attach
    from tokenreel.trainer.adapters.lightning import DataModule
    from tokenreel.trainer.adapters.transformers import Trainer

    def loader():
        return Loader(mix, **RUN, micro_batch_size=2, max_steps=4)

    seen = []
    model = llama()
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0].tolist())
    )
    arguments = transformers.TrainingArguments(tmp_path, max_steps=4, save_strategy="no", **QUIET)
    Trainer(model, arguments, loader=loader()).train()
    assert seen == expected(mix)
    assert {len(ids[0]) for ids in seen} == {48, 96}

    batches = attach(accelerate.Accelerator(cpu=True), loader())
    assert [batch["input_ids"].tolist() for batch in batches] == expected(mix)

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    seen.clear()
    module = Module()
    module.model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=4, accelerator="cpu", **quiet)
    trainer.fit(module, datamodule=DataModule(mix, **RUN, micro_batch_size=2))
    assert seen == expected(mix)


def test_jax_follows_it(mix):
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    loader = ShardedLoader(mix, sharding=sharding, **RUN, micro_batch_size=2, max_steps=4)
    assert [batch["input_ids"].tolist() for batch in loader.forever()] == expected(mix)


def test_megatron_stops_at_it_and_resumes_at_the_new_length(mix):
    first = ExternalIterator(mix, args_of(seq_length=48), **ALONE, **RUN)
    batches = list(itertools.islice(first, 8))
    with pytest.raises(UsageError, match="step 2 have 96 tokens, and --seq-length is 48"):
        next(first)
    second = ExternalIterator(mix, args_of(16, seq_length=96, global_batch_size=4), **ALONE, **RUN)
    batches += itertools.islice(second, 4)
    assert [batch["tokens"].tolist() for batch in batches] == expected(mix, epoch_end="carry")


def test_torchtitan_stops_at_it_and_resumes_at_the_new_length(mix):
    first = dataloader(mix, arguments=RUN)
    batches = list(itertools.islice(first, 8))
    with pytest.raises(UsageError, match="step 2 have 96 tokens, and max_context_length is 48"):
        next(iter(first))
    sizes = {"max_context_length": 96, "num_tokens_per_microbatch": 2 * 96}
    second = first._config.build(dp_world_size=1, dp_rank=0, **sizes)
    second.load_state_dict(first.state_dict())
    batches += itertools.islice(second, 4)
    assert [batch.input.view(2, -1).tolist() for batch in batches] == expected(mix)
