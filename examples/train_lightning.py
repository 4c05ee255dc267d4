"""torchrun --nproc-per-node 2 examples/train_lightning.py DATASET OUT.

Run it again to resume.
"""

import os
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional

import tokenreel
from tokenreel.trainer.adapters.lightning import DataModule


class Bigrams(lightning.LightningModule):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Embedding(vocab_size, 32), torch.nn.Linear(32, vocab_size)
        )

    def training_step(self, batch: tokenreel.Batch) -> torch.Tensor:
        logits = self.layers(batch["input_ids"]).flatten(0, 1)
        loss = functional.cross_entropy(logits, batch["targets"].flatten(), reduction="sum")
        if batch.ends_step:
            self.print(f"step {batch.step}: loss {loss.item() / max(batch.loss_tokens, 1)}")
        return loss * batch.loss_scale

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


dataset, out = sys.argv[1:]
data = DataModule(dataset, seq_len=64, global_batch_size=8, micro_batch_size=2, shift=True)
lightning.seed_everything(0)
trainer = lightning.Trainer(
    devices=int(os.environ.get("WORLD_SIZE", 1)),
    max_steps=24,
    callbacks=[ModelCheckpoint(out, "{step:06}", every_n_train_steps=5, save_top_k=-1)],
    logger=False,
    enable_progress_bar=False,
)
model = Bigrams(tokenreel.open_dataset(dataset).info.vocab_size)
trainer.fit(model, data, ckpt_path=max(Path(out).glob("*.ckpt"), default=None))
