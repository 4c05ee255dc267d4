"""torchrun --nproc-per-node 2 examples/train_torchtitan.py DATASET OUT.

Run it again to resume, on any number of ranks. torchtitan's own trainer needs CUDA, so this is a
small loop in its manner. docs/frameworks.md shows the config to give to that trainer.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn import functional

from tokenreel.trainer.adapters.torchtitan import DataLoader

CONTEXT, MICROBATCH_TOKENS, STEP_TOKENS = 64, 128, 512

dataset, out = sys.argv[1:]
dist.init_process_group("gloo")
config = DataLoader.Config(
    dataset=dataset, num_tokens_per_train_step=STEP_TOKENS, arguments={"document_mask": True}
)
dataloader = config.build(
    dp_world_size=dist.get_world_size(),
    dp_rank=dist.get_rank(),
    tokenizer=None,
    max_context_length=CONTEXT,
    num_tokens_per_microbatch=MICROBATCH_TOKENS,
)

torch.manual_seed(0)
vocab_size = dataloader.loader.info.vocab_size
model = torch.nn.Sequential(torch.nn.Embedding(vocab_size, 32), torch.nn.Linear(32, vocab_size))
optimizer = torch.optim.SGD(model.parameters(), 0.5)
states = {"model": model, "dataloader": dataloader}
if saved := list(Path(out).glob("step-*")):
    dcp.load(states, checkpoint_id=max(saved))

microbatches = iter(dataloader)
accumulation = STEP_TOKENS // (MICROBATCH_TOKENS * dist.get_world_size())
for step in range(dataloader.loader.step, 24):
    group = [next(microbatches) for _ in range(accumulation)]
    targets = sum(microbatch.loss_token_counts for microbatch in group)
    dist.all_reduce(targets)
    total = torch.zeros(())
    for microbatch in group:
        logits = model(microbatch.input)
        loss = functional.cross_entropy(logits, microbatch.labels, reduction="sum") / targets
        loss.backward()
        total += loss.detach()
    for tensor in (total, *(parameter.grad for parameter in model.parameters())):
        dist.all_reduce(tensor)  # torchtitan sums over ranks
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {total}")
    if (step + 1) % 5 == 0:
        dcp.save(states, checkpoint_id=f"{out}/step-{step + 1:06}")
dist.barrier()
dist.destroy_process_group()
