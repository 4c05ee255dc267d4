"""Fine-tunes a transformers model on packed conversations: finetune_chat.py DATASET MODEL OUT.

tokenreel build chats.jsonl --chat messages --max-tokens 1024 --out data/chat \\
    --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
python examples/finetune_chat.py data/chat HuggingFaceTB/SmolLM2-135M-Instruct runs/chat

Run it again to resume, or under torchrun for several GPUs.
"""

import sys
from pathlib import Path

import transformers

import tokenreel
from tokenreel.trainer.adapters.transformers import Trainer

dataset, model_name, out = sys.argv[1:]
loader = tokenreel.Loader(
    dataset,
    seq_len=1024,
    global_batch_size=8,
    micro_batch_size=1,
    layout="bestfit",  # whole conversations, several to a row
    document_mask=True,  # none of them sees another
)
arguments = transformers.TrainingArguments(
    out,
    max_steps=2 * len(loader) // loader.micro_batches,  # two epochs
    save_steps=100,
    logging_steps=1,
    learning_rate=1e-4,
    use_cpu=not transformers.utils.is_torch_cuda_available(),
    report_to=[],
)
model = transformers.AutoModelForCausalLM.from_pretrained(model_name)
trainer = Trainer(model, arguments, loader=loader)
trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
trainer.save_model()
