"""Lightning. `make test-floors` runs these on the oldest release too."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torchmetrics import MeanMetric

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
from tokenreel.trainer.adapters.lightning import DataModule

BASE = {"seq_len": 24, "global_batch_size": 3, "micro_batch_size": 1}
QUIET = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


class Model(lightning.LightningModule):
    def __init__(self, on_batch=lambda model, batch: None):
        super().__init__()
        self.layers, self.on_batch, self.seen = make_model(), on_batch, []

    def training_step(self, batch):
        self.on_batch(self, batch)
        self.seen.append((batch.step, self.global_step, rows_of([batch])))
        return summed_loss(self.layers(batch["input_ids"]).float(), batch) * batch.loss_scale

    def configure_optimizers(self):
        return torch.optim.SGD(self.layers.parameters(), 1.0)


class Validating(Model):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def on_fit_start(self):
        self.trainer.datamodule.loader.amend(quarantine=QUARANTINE)

    def validation_step(self, batch):
        loss = summed_loss(self.layers(batch["input_ids"]), batch) * batch.loss_scale
        self.mean.update(loss, weight=batch.loss_tokens)
        self.log("loss", self.mean, batch_size=1)


def trainer_for(max_steps=4, **options):
    return lightning.Trainer(max_steps=max_steps, accelerator="cpu", **QUIET | options)


def train_and_validate(folder, mix):
    results = {}
    for name, options in RUNS.items():
        data = DataModule(mix, **options, micro_batch_size=1, validation=True)
        model, trainer = Validating(), trainer_for(99, devices=2)
        trainer.fit(model, data)
        [metrics] = trainer.validate(model, data, verbose=False)
        results[name] = flat(model.parameters()), metrics["loss"]
    return results


def test_two_ranks_get_the_gradient_and_the_validation_loss_of_one_process(mix, tmp_path):
    [results, _] = on_ranks(2, train_and_validate, tmp_path, mix)
    for name, options in RUNS.items():
        (weights, validation_loss), model = results[name], make_model()
        assert_same(weights, trained_alone(mix, options, model, quarantine=QUARANTINE))
        [batch] = Loader(mix, **options).held_out(global_batch_size=999)
        expected = summed_loss(model(batch["input_ids"]), batch) / batch.loss_tokens
        assert validation_loss == pytest.approx(expected.item(), rel=1e-4), name


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [6]),
        ({"val_check_interval": 2}, [2, 4, 6]),
        ({"val_check_interval": 2, "check_val_every_n_epoch": None}, [2, 4, 6]),
        ({"val_check_interval": 9, "accumulate_grad_batches": 3}, [3, 6]),
    ],
)
def test_validation_keeps_to_its_steps_through_a_ramp(mix, options, steps):
    class Noting(Validating):
        def on_validation_start(self):
            validated.append(self.global_step)

    validated, ramp = [], [{"step": 1, "global_batch_size": 5}]
    data = DataModule(mix, **BASE, schedule=ramp, validation={"max_rows": 3})
    trainer_for(6, num_sanity_val_steps=0, **options).fit(Noting(), data)
    assert validated == steps


def test_a_batch_keeps_its_attributes_when_it_is_rebuilt(mix):
    def as_ddp_does(model, batch):
        [rebuilt] = torch.distributed.utils._recursive_to(batch, torch.device("cpu"), False)
        assert rebuilt is not batch
        assert (rebuilt.ends_step, rebuilt.digest) == (batch.ends_step, batch.digest)

    model = Model(as_ddp_does)
    trainer_for(precision="bf16-true").fit(model, DataModule(mix, **BASE))
    assert [row for *_, [row] in model.seen] == rows_of(Loader(mix, **BASE, max_steps=4))


@pytest.mark.parametrize("micro_batch_size", [1, 3])
@pytest.mark.parametrize("batches_done", [4, 8])
def test_a_step_that_a_failure_cut_is_repeated_at_any_pace(
    mix, tmp_path, batches_done, micro_batch_size
):
    """The failures are in the middle of step 1, and in its last batch."""
    options = BASE | {"schedule": [{"step": 1, "global_batch_size": 6}]}

    def fail(model, batch):
        assert len(model.seen) != batches_done

    saving = trainer_for(
        callbacks=[OnExceptionCheckpoint(tmp_path)],
        enable_checkpointing=True,
        default_root_dir=tmp_path,
    )
    with pytest.raises(AssertionError):
        saving.fit(Model(fail), DataModule(mix, **options))
    whole, resumed = Model(), Model()
    trainer_for().fit(whole, DataModule(mix, **options))
    data = DataModule(mix, **options | {"micro_batch_size": micro_batch_size})
    trainer_for().fit(resumed, data, ckpt_path=tmp_path / "on_exception.ckpt")
    assert [step for step, *_ in whole.seen] == [step for _, step, _ in whole.seen]
    assert [r for *_, rows in resumed.seen for r in rows] == [row for *_, [row] in whole.seen[3:]]
    assert_same(flat(resumed.parameters()), flat(whole.parameters()))


def test_the_count_follows_an_amendment_and_a_wrong_one_is_refused(mix):
    def amend(model, batch):
        if not model.seen:
            model.trainer.datamodule.loader.amend(global_batch_size=20)

    model = Model(amend)
    trainer_for().fit(model, DataModule(mix, **BASE))
    assert [steps for *steps, _ in model.seen] == [
        [n, n] for n in [0] * 3 + [1] * 20 + [2] * 20 + [3] * 20
    ]
    with pytest.raises(UsageError, match="is 2, but step 0 has 3 batches"):
        trainer_for(accumulate_grad_batches=2).fit(Model(), DataModule(mix, **BASE))


def test_a_model_inside_loses_its_cache_and_flash_attention_gets_one_row(mix):
    shapes = []
    model = Model(lambda _, batch: shapes.append(batch["input_ids"].shape))
    model.inner = llama()
    model.inner.config._attn_implementation = "flash_attention_2"
    data = DataModule(mix, **BASE | {"micro_batch_size": 3}, document_mask=True)
    trainer_for(1).fit(model, data)
    assert (shapes, model.inner.config.use_cache) == ([(1, 72)], False)
