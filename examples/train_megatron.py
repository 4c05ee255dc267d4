"""torchrun --nproc-per-node 2 examples/train_megatron.py DATASET OUT.

Run it again to resume, on any number of ranks. Megatron-LM's own loop needs CUDA, so this is a
small one in its manner. docs/frameworks.md shows the provider to give to `pretrain`.
"""

import sys
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import (
    get_num_microbatches,
    init_num_microbatches_calculator,
)
from torch.nn import functional

import tokenreel
from tokenreel.trainer.adapters.megatron import ExternalIterator

dataset, out = sys.argv[1:]
checkpoint = Path(out, "checkpoint.pt")
args = Namespace(seq_length=64, micro_batch_size=2, global_batch_size=8, consumed_train_samples=0)
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel()
init_num_microbatches_calculator(
    rank=dist.get_rank(),
    rampup_batch_size=None,
    global_batch_size=args.global_batch_size,
    micro_batch_size=args.micro_batch_size,
    data_parallel_size=parallel_state.get_data_parallel_world_size(),
)

torch.manual_seed(0)
vocab_size = tokenreel.open_dataset(dataset).info.vocab_size
model = torch.nn.Sequential(torch.nn.Embedding(vocab_size, 32), torch.nn.Linear(32, vocab_size))
optimizer = torch.optim.SGD(model.parameters(), 0.5)
if checkpoint.exists():
    weights, args.consumed_train_samples = torch.load(checkpoint)
    model.load_state_dict(weights)

batches = ExternalIterator(dataset, args)
for iteration in range(args.consumed_train_samples // args.global_batch_size, 24):
    totals = torch.zeros(2)  # the loss, and the targets
    for _ in range(get_num_microbatches()):
        batch = next(batches)
        logits = model(batch["tokens"]).transpose(1, 2)
        losses = functional.cross_entropy(logits, batch["labels"], reduction="none")
        loss = (losses * batch["loss_mask"]).sum()
        loss.backward()
        totals += torch.stack([loss.detach(), batch["loss_mask"].sum()])
    dist.all_reduce(totals)
    for parameter in model.parameters():  # as --calculate-per-token-loss does
        dist.all_reduce(parameter.grad)
        parameter.grad /= totals[1]
    optimizer.step()
    optimizer.zero_grad()
    args.consumed_train_samples += args.global_batch_size
    if dist.get_rank() == 0:
        print(f"step {iteration}: loss {totals[0] / totals[1]}")
        if (iteration + 1) % 5 == 0:
            checkpoint.parent.mkdir(exist_ok=True)
            torch.save((model.state_dict(), args.consumed_train_samples), checkpoint)
dist.barrier()
dist.destroy_process_group()
