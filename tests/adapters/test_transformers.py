"""Hugging Face's Trainer. `make test-floors` runs these on the oldest release too."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate import ParallelismConfig

from tests.adapters.support import QUIET, llama, logits_of, on_ranks
from tests.support import PROJECT, rows_of
from tests.trainer.gradients import QUARANTINE, RUNS, assert_same, flat, trained_alone
from tokenreel import Batch, Loader, UsageError
from tokenreel.trainer.adapters.transformers import Trainer
from tokenreel.trainer.batch import with_attributes

BASE = {"seq_len": 24, "global_batch_size": 4, "micro_batch_size": 2}
MASKED = BASE | {"seq_len": 96, "layout": "bestfit", "document_mask": True}
SGD = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}


class Noting(Trainer):
    """Keeps the batches that reach the model, after Trainer has rebuilt them."""

    def __init__(self, model, out, loader, evaluate_on=None, callbacks=None, **options):
        options = QUIET | SGD | {"max_steps": 6, "save_strategy": "no"} | options
        arguments = transformers.TrainingArguments(out, **options)
        more = {"eval_dataset": evaluate_on, "callbacks": callbacks}
        super().__init__(model, arguments, loader=loader, **more)
        self.seen = []

    def compute_loss(self, model, inputs, *arguments, **keywords):
        self.seen.append(inputs)
        return super().compute_loss(model, inputs, *arguments, **keywords)


class OwnMean(torch.nn.Module):
    """A model that cannot be told what to divide by."""

    def __init__(self):
        super().__init__()
        self.inner = llama()

    def forward(self, input_ids, labels=None, attention_mask=None):
        return self.inner(input_ids, attention_mask=attention_mask, labels=labels)


def train_and_evaluate(folder, mix):
    results = {}
    for name, options in (*RUNS.items(), ("own mean", RUNS["bestfit"])):
        loader = Loader(mix, **options, micro_batch_size=1)
        loader.amend(quarantine=QUARANTINE)
        model = OwnMean() if name == "own mean" else llama()
        trainer = Noting(model, folder, loader, loader.held_out(), max_steps=99)
        trainer.train()
        results[name] = flat(model.parameters()), trainer.evaluate()["eval_loss"]
    return results


def test_two_ranks_get_the_gradient_and_the_validation_loss_of_one_process(mix, tmp_path):
    [results, _] = on_ranks(2, train_and_evaluate, tmp_path, mix)
    for name, (weights, validation_loss) in results.items():
        options, model = RUNS.get(name, RUNS["bestfit"]), llama()
        assert_same(weights, trained_alone(mix, options, model, logits_of, QUARANTINE))
        [batch] = Loader(mix, **options).held_out(global_batch_size=999)
        logits = logits_of(model, batch)[:, :-1].flatten(0, 1)
        expected = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:].flatten())
        assert validation_loss == pytest.approx(expected.item(), rel=1e-4), name


class MeanOnly(Noting):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


class Unscaled(Noting):
    loss_is_scaled_for_ga = False


@pytest.mark.parametrize(
    ("kind", "options"),
    [(MeanOnly, {}), (Noting, {"label_smoothing_factor": 1e-9})]
    + [(Unscaled, {})] * hasattr(transformers.Trainer, "loss_is_scaled_for_ga"),
)
def test_any_kind_of_loss_is_weighed_alike(mix, tmp_path, kind, options):
    def trained(kind, **options):
        loader = Loader(mix, **RUNS["bestfit"], micro_batch_size=1)
        trainer = kind(llama(), tmp_path, loader, loader.held_out(), max_steps=99, **options)
        trainer.train()
        return flat(trainer.model.parameters()), trainer.evaluate()["eval_loss"]

    (weights, loss), (expected, expected_loss) = trained(kind, **options), trained(Noting)
    assert_same(weights, expected)
    assert loss == pytest.approx(expected_loss, rel=1e-4)


def test_a_seek_after_a_failure_holds(mix, tmp_path):
    def fail(self, args, state, control, **_):
        if state.global_step == 2 and loader.step == 3:
            raise RuntimeError("a spike")

    loader = Loader(mix, **BASE)
    failing = type("Failing", (transformers.TrainerCallback,), {"on_pre_optimizer_step": fail})
    trainer = Noting(llama(), tmp_path, loader, callbacks=[failing()], max_steps=3)
    with pytest.raises(RuntimeError, match="a spike"):
        trainer.train()
    loader.seek(step=10)
    trainer.seen.clear()
    trainer.train()
    assert sorted({batch.step for batch in trainer.seen}) == [10, 11, 12]


def test_a_later_stage_can_reuse_the_arguments(mix, tmp_path):
    first = Noting(llama(), tmp_path, Loader(mix, **BASE), max_steps=1)
    first.train()
    loader = Loader(mix, **BASE | {"global_batch_size": 6})
    Trainer(first.model, first.args, loader=loader).train()
    assert loader.step == 1


def test_a_ramp_resumes_onto_the_same_weights(mix, tmp_path):
    ramp = [{"step": 1, "global_batch_size": 6}, {"step": 4, "global_batch_size": 8}]

    def trained(resume=None):
        loader = Loader(mix, **BASE, schedule=ramp)
        trainer = Noting(llama(), tmp_path, loader, save_strategy="steps", save_steps=3)
        trainer.train(resume_from_checkpoint=resume)
        assert trainer.state.global_step == loader.step == 6
        return [batch.step for batch in trainer.seen], flat(trainer.model.parameters())

    (steps, weights), (later, resumed) = trained(), trained(str(tmp_path / "checkpoint-3"))
    assert [steps.count(step) for step in range(6)] == [2, 3, 3, 3, 4, 4]
    assert later == steps[8:]
    assert resumed.equal(weights)


def test_a_count_that_no_step_has_is_refused(mix, tmp_path):
    with pytest.raises(UsageError, match="is 3, but step 0 has 2 batches"):
        Noting(llama(), tmp_path, Loader(mix, **BASE), gradient_accumulation_steps=3).train()


@pytest.mark.parametrize("moment", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_latest_a_checkpoint_on_a_signal_has_the_last_finished_step(mix, tmp_path, moment):
    def ask(self, args, state, control, **_):
        if state.global_step == 3:
            jit.jit_manager.is_checkpoint_requested = True

    signaller = type("Signaller", (transformers.TrainerCallback,), {moment: ask})()
    trainer = Noting(llama(), tmp_path, Loader(mix, **BASE), enable_jit_checkpoint=True)
    [jit] = (c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
    trainer.callback_handler.callbacks.insert(0, signaller)
    trainer.train()
    assert Loader(mix, state=tmp_path / "checkpoint-3").step == 3


def test_running_out_of_memory_loses_no_step(mix, tmp_path):
    class Failing(Noting):
        failures = 2

        def compute_loss(self, *arguments, **keywords):
            if self.failures:
                self.failures -= 1
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(*arguments, **keywords)

    trainer = Failing(llama(), tmp_path, Loader(mix, **BASE), auto_find_batch_size=True)
    trainer.train()
    assert rows_of(trainer.seen) == rows_of(Loader(mix, **BASE, max_steps=6))


def tensor_parallel(folder, mix):
    class Sharded(Noting):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.accelerator.state.parallelism_config = ParallelismConfig(tp_size=2)

    model = llama()
    trainer = Sharded(model, folder, Loader(mix, **BASE))
    rows = rows_of([next(iter(trainer.loader))])
    trainer.accelerator.state.parallelism_config = None
    with pytest.raises(UsageError, match="there are 1 data-parallel ranks, and the loader has 2"):
        Sharded(model, folder, Loader(mix, **BASE, group=torch.distributed.group.WORLD))
    return rows


def test_ranks_that_share_a_model_get_the_same_rows(mix, tmp_path):
    expected = rows_of([next(iter(Loader(mix, **BASE)))])
    assert on_ranks(2, tensor_parallel, tmp_path, mix) == [expected] * 2


def leak(model, batch):
    """How far the logits of a row's later documents move when its first one changes."""
    positions = batch["position_ids"]
    row = int((positions[:, 1:] == 0).any(1).nonzero()[0])
    start = int((positions[row] == 0).nonzero()[1])
    changed = batch["input_ids"].clone()
    changed[row, :start] = 65
    with torch.no_grad():
        before, after = (
            model(**batch | {"input_ids": i}).logits for i in (batch["input_ids"], changed)
        )
    return (before - after)[row, start:].abs().max().item()


def test_a_default_model_leaks_through_its_cache_until_it_is_the_trainers(mix, tmp_path):
    model, loader = llama(), Loader(mix, **MASKED)
    assert leak(model, next(iter(Loader(mix, **MASKED)))) > 0.01
    trainer = Noting(model, tmp_path, loader, max_steps=1)
    trainer.train()
    assert leak(model, trainer.seen[0]) == 0


@pytest.mark.parametrize("number", [0, 1])
def test_the_documented_calls_keep_documents_apart(mix, number):
    call = re.findall(r"model\(\*\*batch.*\)", (PROJECT / "docs/rows.md").read_text())[number]
    model, batch = llama(), next(iter(Loader(mix, **MASKED)))

    def as_documented(**inputs):
        logits = eval(call, {"model": model, "batch": with_attributes(Batch(inputs), batch)}).logits
        return SimpleNamespace(logits=logits.view(2, 96, -1))

    assert leak(as_documented, batch) == 0


def like_flash_attention(module, query, key, value, mask, position_ids=None, **options):
    """FlashAttention needs a GPU. This finds boundaries by transformers' own test for it."""
    from transformers.modeling_flash_attention_utils import _is_packed_sequence

    visible = torch.ones(query.shape[2], query.shape[2], dtype=torch.bool).tril()
    if _is_packed_sequence(position_ids, len(query)):
        document = (position_ids[0] == 0).cumsum(0)
        visible &= document[:, None] == document
    attended = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible)
    return attended.transpose(1, 2).contiguous(), None


def with_attention(name):
    transformers.AttentionInterface.register(name, like_flash_attention)
    model = llama(use_cache=False)
    model.config._attn_implementation = name
    return model


def test_batches_are_flattened_for_flash_attention(mix, tmp_path):
    model = with_attention("like_flash")
    assert leak(model, next(iter(Loader(mix, **MASKED)))) > 0.01
    trainer = Noting(model, tmp_path, Loader(mix, **MASKED), max_steps=1)
    trainer.train()
    assert trainer.seen[0]["input_ids"].shape == (1, 2 * 96)
    assert leak(model, trainer.seen[0]) == 0


def test_a_model_that_leaks_anyway_is_refused(mix, tmp_path):
    with pytest.raises(UsageError, match="lets documents see each other"):
        Noting(with_attention("unknown"), tmp_path, Loader(mix, **MASKED)).train()
    with pytest.raises(UsageError, match="checks_isolation = False"):
        Noting(with_attention("unknown").bfloat16(), tmp_path, Loader(mix, **MASKED)).train()
    trainer = Noting(with_attention("unknown"), tmp_path, Loader(mix, **MASKED), max_steps=1)
    trainer.checks_isolation = False
    assert trainer.train().global_step == 1


def test_latest_a_hybrid_model_is_given_its_boundaries_and_never_trained_leaking(mix, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    layers = ["linear_attention", "full_attention"]
    config = transformers.Qwen3_5TextConfig(vocab_size=261, layer_types=layers, **sizes, **heads)
    model, given = transformers.Qwen3_5ForCausalLM(config), []
    model.register_forward_pre_hook(lambda _, __, inputs: given.append(inputs), with_kwargs=True)
    # Without the kernels that honour boundaries, it leaks in silence, or refuses if it has them.
    assert leak(model, next(iter(Loader(mix, **MASKED)))) > 0
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        Noting(model, tmp_path, Loader(mix, **MASKED)).train()
    assert {"seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"} <= given[-1].keys()


def test_each_source_can_be_evaluated_during_training(mix, tmp_path):
    loader = Loader(mix, **BASE)
    sources = loader.held_out().by_source()
    trainer = Noting(llama(), tmp_path, loader, sources, eval_strategy="steps", eval_steps=3)
    trainer.train()
    logged = json.dumps(trainer.state.log_history)
    assert [logged.count(f"eval_{name}_loss") for name in sources] == [2, 2, 2]


def test_an_older_release_is_refused(mix, tmp_path, monkeypatch):
    from tokenreel.trainer.adapters import transformers as adapter

    monkeypatch.setattr(adapter.transformers, "__version__", "4.56.2")
    with pytest.raises(UsageError, match=r"transformers 4\.57 or later"):
        Noting(llama(), tmp_path, Loader(mix, **BASE))
