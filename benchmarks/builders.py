"""Peers' builds, each run in its own environment: builders.py NAME TOKENIZER OUT INPUT..."""

import os
import sys
from pathlib import Path


def gigatoken(tokenizer, out, inputs):
    """Its file API, and then a write of tokens and lengths. It adds no EOS, and hashes nothing."""
    import awkward
    import gigatoken
    import numpy as np

    encoded = gigatoken.Tokenizer(tokenizer).encode_files(gigatoken.JsonlFileSource(inputs))
    tokens, lengths = awkward.flatten(encoded).to_numpy(), awkward.num(encoded).to_numpy()
    for name, array in (("tokens", tokens.astype(np.uint16)), ("lengths", lengths)):
        with (out / name).open("wb") as file:
            array.tofile(file)
            os.fsync(file.fileno())


def datatrove(tokenizer, out, inputs):
    """A task for each file, and there is one for each core. It is spared its shuffle."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    reader = JsonlReader(str(Path(inputs[0]).parent), glob_pattern="*.jsonl")
    writer = DocumentTokenizer(
        str(out), tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
    )
    LocalPipelineExecutor(
        [reader, writer], tasks=len(inputs), start_method="fork", logging_dir=str(out / "logs")
    ).run()


def chat_map(tokenizer, out, inputs):
    """A process for each core. It makes no masks, and saves its first ids to compare with."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import datasets
    import numpy as np
    import transformers

    # AutoTokenizer would leave out this tokenizer.json's rule for digits, and give other ids.
    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(Path(tokenizer).parent)
    chats = datasets.load_dataset("json", data_files=inputs, split="train", cache_dir=str(out))
    mapped = chats.map(
        lambda batch: {"ids": loaded.apply_chat_template(batch["messages"])["input_ids"]},
        batched=True,
        num_proc=os.cpu_count(),
        remove_columns=chats.column_names,
    )
    np.save(out / "first.npy", np.concatenate(mapped[:5000]["ids"]))


if __name__ == "__main__":
    name, tokenizer, out, *inputs = sys.argv[1:]
    Path(out).mkdir()
    globals()[name](f"{tokenizer}/tokenizer.json", Path(out), inputs)
