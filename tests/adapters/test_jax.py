"""JAX, on real processes. `make test-floors` runs these on the oldest release too."""

import contextlib
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.support import PROJECT, Process, free_port
from tokenreel import Loader
from tokenreel.trainer.adapters.jax import ShardedLoader

OPTIONS = {"seq_len": 48, "global_batch_size": 8, "layout": "documents", "sources": ["tiny"]}


def on_processes(count, *command, devices=1):
    """What each prints. They are given the coordinator, their count and their number."""
    coordinator = f"127.0.0.1:{free_port()}"
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        start = {"env": variables, "stdout": subprocess.PIPE}
        processes = [
            stack.enter_context(Process(sys.executable, *command, coordinator, count, n, **start))
            for n in range(count)
        ]
        said = [process.communicate()[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * count
    return said


def test_the_example_learns_and_resumes_on_fewer_processes(mix, tmp_path):
    def losses(processes):
        said = on_processes(processes, PROJECT / "examples/train_jax.py", mix, tmp_path)[0]
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (.*)", said)}

    whole, resumed = losses(2), losses(1)
    assert whole[0] == pytest.approx(np.log(261))  # so the divisor is the targets of both
    assert whole[23] < whole[0] - 2
    assert resumed == pytest.approx({step: whole[step] for step in range(20, 24)}, rel=1e-5)


_SHARDINGS = f"""
import json, sys, jax, numpy as np, tokenreel
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tokenreel.trainer.adapters.jax import ShardedLoader
dataset, address, count, number = sys.argv[1:]
jax.distributed.initialize(address, int(count), int(number), coordinator_bind_address=address)
plain = tokenreel.Loader(dataset, **{OPTIONS}, device="numpy")
said = {{"plain": next(iter(plain)).row_ids.tolist()}}
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("hosts", "devices"))
for name, spec in {{
    "rows": [("hosts", "devices")],
    "rows and columns": ["hosts", "devices"],
    "the model across hosts": ["devices"],
    "interleaved": [("devices", "hosts")],
}}.items():
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    steps = ShardedLoader(dataset, sharding=sharding, **{OPTIONS}, max_steps=2).steps()
    said[name] = [
        [step.loss_tokens, process_allgather(batch["targets"], tiled=True).tolist()]
        for step in steps for batch in step if batch["targets"].sharding == sharding
    ]
assert "torch" not in sys.modules
print(json.dumps(said))
"""


def test_any_sharding_has_each_row_of_a_step_once(mix):
    said = [
        json.loads(text.splitlines()[-1])
        for text in on_processes(2, "-c", _SHARDINGS, mix, devices=2)
    ]
    batches = list(Loader(mix, **OPTIONS, shift=True, pad_multiple=48, max_steps=2))
    assert said[0].pop("plain") + said[1].pop("plain") == batches[0].row_ids.tolist()
    assert said[0] == said[1]
    assert len(batches[1].row_ids) < 8
    for name, steps in said[0].items():
        for (loss_tokens, rows), batch in zip(steps, batches, strict=True):
            expected = batch["targets"].tolist()
            assert sorted(rows) == sorted(expected + [[-100] * 48] * (8 - len(expected))), name
            assert loss_tokens == batch.loss_tokens


def test_jit_takes_a_batch_and_compiles_once(mix):
    traces = []

    @jax.jit
    def targets(batch):
        traces.append(batch["input_ids"].dtype)
        return (batch["targets"] != -100).sum()

    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    for loader in (
        ShardedLoader(mix, sharding=sharding, **OPTIONS),
        Loader(mix, seq_len=9, global_batch_size=4, shift=True, max_steps=5, device="numpy"),
    ):
        assert all(targets(batch) == batch.loss_tokens for batch in loader)
    assert traces == [np.int32] * 2


def test_segments_and_maxtexts_keys(mix):
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    options = {"seq_len": 96, "global_batch_size": 4, "layout": "bestfit", "document_mask": True}
    ours, theirs = (
        ShardedLoader(mix, sharding=sharding, maxtext=m, **options) for m in (False, True)
    )
    for batch, named in zip(ours.held_out(), theirs.held_out(), strict=True):
        for row, told in enumerate(ours.held_out().explain(batch.step).rows):
            numbers = [n for n, piece in enumerate(told.pieces, 1) for _ in range(piece.tokens)]
            assert batch["segment_ids"][row].tolist() == (numbers[:-1] + [0] * 96)[:96]
        assert {value.dtype for value in named.values()} == {np.dtype("int32")}
        assert (named["inputs"] == batch["input_ids"]).all()
        assert (named["inputs_segmentation"] == batch["segment_ids"]).all()
        assert (named["inputs_position"] == batch["position_ids"]).all()
        scored = named["targets_segmentation"] != 0
        assert (np.where(scored, named["targets"], -100) == batch["targets"]).all()
    assert named.keys() == {
        a + b for a in ("inputs", "targets") for b in ("", "_position", "_segmentation")
    }
