"""The examples, with the real libraries on two ranks. `make test-frameworks` runs these."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import PROJECT, run, torchrun
from tokenreel import Loader


@pytest.mark.parametrize("name", ["transformers", "accelerate", "lightning"])
def test_a_killed_and_resumed_run_trains_on_the_same_batches(name, mix, tmp_path):
    def train(out, log, stop=0):
        script = PROJECT / "tests/adapters/recorded.py", tmp_path / log, stop
        with torchrun(
            2, *script, PROJECT / f"examples/train_{name}.py", mix, tmp_path / out
        ) as job:
            assert (job.wait() == 0) == (not stop)
        lines = ((tmp_path / f"{log}-{rank}").read_text().splitlines() for rank in range(2))
        return [list(map(json.loads, rank)) for rank in lines]

    whole, before, after = train("a", "whole"), train("b", "before", stop=26), train("b", "after")
    options = {"seq_len": 64, "global_batch_size": 8, "micro_batch_size": 2, "max_steps": 24}
    options["shift"] = name != "transformers"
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


@pytest.mark.parametrize("name", ["megatron", "torchtitan"])
def test_a_run_resumes_at_another_data_parallel_size(name, mix, tmp_path):
    def losses(ranks):
        script = PROJECT / "tests/adapters/recorded.py", tmp_path / "log", 0
        example = PROJECT / f"examples/train_{name}.py", mix, tmp_path / "out"
        with torchrun(ranks, *script, *example, stdout=subprocess.PIPE) as job:
            said = job.communicate()[0]
        assert job.returncode == 0
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (.*)", said)}

    whole, resumed = losses(2), losses(1)
    assert whole[23] < whole[0] - 2
    assert resumed == pytest.approx({step: whole[step] for step in range(20, 24)}, rel=1e-5)


_AROUND_THE_SNIPPETS = {
    "Hugging Face Trainer": (
        "import transformers\n"
        "config = transformers.GPT2Config(vocab_size=261, n_embd=8, n_layer=1, n_head=1)\n"
        "model = transformers.GPT2LMHeadModel(config)\n"
    ),
    "accelerate": (
        "import accelerate\n"
        "accelerator, model = accelerate.Accelerator(), torch.nn.Embedding(261, 1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "summed_loss = lambda batch: model(batch['input_ids']).sum()\n"
        "loader = tokenreel.Loader('data/corpus', seq_len=8, global_batch_size=2, max_steps=2)\n"
    ),
    "JAX": (
        "import jax\n"
        "mesh = jax.sharding.Mesh(jax.devices(), 'data')\n"
        "summed_loss = lambda batch: batch['targets'].sum()\n"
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
