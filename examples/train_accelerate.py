"""torchrun --nproc-per-node 2 examples/train_accelerate.py DATASET OUT.

Run it again to resume.
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.nn import functional

import tokenreel
from tokenreel.trainer.adapters.accelerate import attach

dataset, out = sys.argv[1:]
accelerator = Accelerator(cpu=not torch.cuda.is_available())
loader = tokenreel.Loader(
    dataset, seq_len=64, global_batch_size=8, micro_batch_size=2, max_steps=24, shift=True
)
batches = attach(accelerator, loader)
torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Embedding(loader.info.vocab_size, 32), torch.nn.Linear(32, loader.info.vocab_size)
)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3))
if saved := list(Path(out).glob("step-*")):
    accelerator.load_state(str(max(saved)))

for batch in batches:
    with accelerator.accumulate(model):
        logits = model(batch["input_ids"]).flatten(0, 1)
        loss = functional.cross_entropy(logits, batch["targets"].flatten(), reduction="sum")
        accelerator.backward(loss * batch.loss_scale)
        optimizer.step()
        optimizer.zero_grad()
    if batch.ends_step:
        accelerator.print(f"step {batch.step}: loss {loss.item() / max(batch.loss_tokens, 1)}")
        if loader.step % 5 == 0:
            accelerator.save_state(f"{out}/step-{loader.step:06}")
accelerator.end_training()
