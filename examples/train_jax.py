"""python examples/train_jax.py DATASET OUT [COORDINATOR PROCESSES NUMBER].

For two processes on one machine, add `127.0.0.1:1234 2 0` to one and `127.0.0.1:1234 2 1` to the
other. Run it again to resume, on any number of them.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tokenreel.trainer.adapters.jax import ShardedLoader

dataset, out, *cluster = sys.argv[1:]
if cluster:
    coordinator, processes, number = cluster
    jax.distributed.initialize(
        coordinator, int(processes), int(number), coordinator_bind_address=coordinator
    )
mesh = Mesh(np.array(jax.devices()), "data")
loader = ShardedLoader(
    dataset,
    sharding=NamedSharding(mesh, PartitionSpec("data")),
    seq_len=64,
    global_batch_size=8,
    micro_batch_size=2,
    layout="bestfit",
    document_mask=True,
    max_steps=24,
)

checkpoint = Path(out, "checkpoint.npz")
rng, vocab_size = np.random.default_rng(0), loader.info.vocab_size
weights = {"embed": rng.normal(size=(vocab_size, 32)), "unembed": np.zeros((32, vocab_size))}
if checkpoint.exists():
    saved = np.load(checkpoint)
    weights = {name: saved[name] for name in weights}
    loader.load_state_dict(json.loads(saved["loader"].item()))


@jax.jit
@jax.value_and_grad
def loss_and_gradient(weights, batch, loss_tokens):
    scores = jax.nn.log_softmax(weights["embed"][batch["input_ids"]] @ weights["unembed"])
    targets = batch["targets"]
    chosen = jnp.take_along_axis(scores, jnp.maximum(targets, 0)[..., None], axis=-1)[..., 0]
    return -jnp.where(targets >= 0, chosen, 0).sum() / loss_tokens  # the sum covers all hosts


for step in loader.steps():
    parts = [loss_and_gradient(weights, batch, max(step.loss_tokens, 1)) for batch in step]
    loss, gradient = jax.device_get(jax.tree.map(lambda *each: sum(each), *parts))
    weights = {name: weights[name] - 0.5 * gradient[name] for name in weights}
    if jax.process_index() == 0:
        print(f"step {step.number}: loss {loss}")
        if loader.step % 5 == 0:
            checkpoint.parent.mkdir(exist_ok=True)
            np.savez(checkpoint, **weights, loader=json.dumps(loader.state_dict()))
