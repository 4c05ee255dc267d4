"""The examples, with the real libraries on two ranks. `make test-frameworks` runs these."""

import json
import subprocess
import sys

import pytest

from tests.support import PROJECT, run, torchrun
from tokenreel import Loader, UsageError

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("name", ["transformers", "accelerate", "lightning"])
def test_a_killed_and_resumed_run_trains_on_the_same_batches(name, mix, tmp_path):
    def train(out, log, stop=0):
        script = PROJECT / "tests/recorded.py", tmp_path / log, stop
        with torchrun(
            2, *script, PROJECT / f"examples/train_{name}.py", mix, tmp_path / out
        ) as job:
            assert (job.wait() == 0) == (not stop)
        lines = ((tmp_path / f"{log}-{rank}").read_text().splitlines() for rank in range(2))
        return [list(map(json.loads, rank)) for rank in lines]

    whole, before, after = train("a", "whole"), train("b", "before", stop=26), train("b", "after")
    options = {"seq_len": 64, "global_batch_size": 8, "micro_batch_size": 2, "max_steps": 24}
    if name != "transformers":
        options |= {"shift": True, "epoch_end": "carry"}
    for rank in range(2):
        loader = Loader(mix, **options, rank=rank, world_size=2)
        assert [ids for ids, _ in whole[rank]] == [
            b["input_ids"].tolist() for b in loader.forever()
        ]
        assert loader.cursor.epoch > 1
        assert len(before[rank]) == 25  # it died inside step 12, and goes back to step 10
        assert before[rank][:20] + after[rank] == whole[rank]  # the weights are the same too
    saved = sorted((tmp_path / "b").glob("*20*"))[0]
    assert run("digest", mix, "--state", saved).stdout.strip() == f"{loader.digest(range(20)):016x}"


def test_accumulation_that_disagrees_with_the_loader_is_refused(mix):
    from accelerate import Accelerator

    from tokenreel.trainer.adapters.accelerate import attach

    loader = Loader(mix, seq_len=8, global_batch_size=8, micro_batch_size=2)
    with pytest.raises(UsageError, match="is 2, but step 0 has 4 batches"):
        next(attach(Accelerator(gradient_accumulation_steps=2, cpu=True), loader))


_INSIDE_A_STEP = """
import sys, lightning, torch
from tokenreel.trainer.adapters.lightning import DataModule

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch):
        print("seen", batch.step, self.global_step, batch.row_ids.tolist())
        return self.weight * 1
    def on_train_batch_end(self, outputs, batch, index):
        if index == 4 and len(sys.argv) == 2:
            self.trainer.save_checkpoint("inside.ckpt")
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)

data = DataModule(sys.argv[1], seq_len=8, global_batch_size=3, micro_batch_size=1)
quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
trainer = lightning.Trainer(max_steps=4, accumulate_grad_batches=3, accelerator="cpu", **quiet)
trainer.fit(Model(), data, ckpt_path=(sys.argv[2:] or [None])[0])
"""


def test_lightning_repeats_a_step_that_a_checkpoint_cut(mix, tmp_path):
    def seen(*checkpoint):
        command = sys.executable, "-c", _INSIDE_A_STEP, mix, *checkpoint
        said = subprocess.check_output(command, cwd=tmp_path, text=True)
        return [line for line in said.splitlines() if line.startswith("seen")]

    whole = seen()
    assert len(whole) == 12
    assert seen("inside.ckpt") == whole[3:]


_AROUND_THE_SNIPPETS = {
    "Hugging Face Trainer": (
        "import transformers\n"
        "config = transformers.GPT2Config(vocab_size=261, n_embd=8, n_layer=1, n_head=1)\n"
        "model = transformers.GPT2LMHeadModel(config)\n"
    ),
    "accelerate": (
        "import accelerate\n"
        "accelerator, model = accelerate.Accelerator(), torch.nn.Linear(1, 1)\n"
        "loader = tokenreel.Loader('data/corpus', seq_len=8, global_batch_size=2, max_steps=2)\n"
        "os.makedirs('out/step-500')\n"
        "torch.save(loader.state_dict(), 'out/step-500/custom_checkpoint_0.pkl')\n"
    ),
    "Lightning": (
        "import lightning\n"
        "class Model(lightning.LightningModule):\n"
        "    def training_step(self, batch): return self.layer(batch['input_ids']).sum()\n"
        "    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)\n"
        "model = Model()\n"
        "model.layer = torch.nn.Embedding(261, 1)\n"
    ),
}


@pytest.mark.parametrize("title", _AROUND_THE_SNIPPETS)
def test_the_snippets_in_the_docs(title, mix, tmp_path):
    section = (PROJECT / "docs/frameworks.md").read_text().partition(f"## {title}\n")[2]
    snippet = section.partition("```python\n")[2].partition("```")[0]
    for large, small in (("=2048", "=8"), ("=256", "=32"), ("=1000", "=2")):
        snippet = snippet.replace(large, small)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/corpus").symlink_to(mix)
    check = "assert (data.loader if 'data' in dir() else loader).step == 2"
    script = f"import os, torch, tokenreel\n{_AROUND_THE_SNIPPETS[title]}{snippet}{check}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
