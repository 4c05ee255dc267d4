"""torchrun --nproc-per-node 2 examples/train_transformers.py DATASET OUT.

Run it again to resume.
"""

import sys
from pathlib import Path

import transformers

import tokenreel
from tokenreel.trainer.adapters.transformers import Trainer

dataset, out = sys.argv[1:]
arguments = transformers.TrainingArguments(
    out,
    max_steps=24,
    save_steps=5,
    logging_steps=1,
    learning_rate=3e-3,
    use_cpu=not transformers.utils.is_torch_cuda_available(),
    report_to=[],
)
loader = tokenreel.Loader(dataset, seq_len=64, global_batch_size=8, micro_batch_size=2)

transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=loader.info.vocab_size, n_embd=32, n_layer=1, n_head=2)
trainer = Trainer(transformers.GPT2LMHeadModel(config), arguments, loader=loader)
trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
