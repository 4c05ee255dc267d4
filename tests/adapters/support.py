"""Runs a test module's own function on real ranks."""

import inspect
import os
import pickle

from tests.support import PROJECT, torchrun

QUIET = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "logging_strategy": "no"}


def on_ranks(ranks, function, folder, *arguments, **variables):
    """What `function(folder, *arguments)` gives on each rank."""
    script = folder / "ranks.py"
    script.write_text(f"""
import os, pickle, runpy, sys, torch.distributed as dist
from pathlib import PosixPath
sys.path.append({str(PROJECT)!r})
function = runpy.run_path({inspect.getfile(function)!r})[{function.__name__!r}]
result = function(*{(folder, *arguments)!r})
with open(f"{folder}/{{os.environ['RANK']}}.pickle", "wb") as file:
    pickle.dump(result, file)
dist.barrier()
os._exit(0)
""")
    with torchrun(ranks, script, env=os.environ | variables) as job:
        assert job.wait() == 0
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(ranks)]


def llama(**options):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=261, num_hidden_layers=1, **sizes | options)
    return transformers.LlamaForCausalLM(config)


def logits_of(model, batch):
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    return model(**inputs, use_cache=False).logits


def let_torchtitan_import():
    """It is written for a later torch. Its data package never uses these two names."""
    import torch.distributed.pipelining as pipelining

    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        if not hasattr(pipelining, name):
            setattr(pipelining, name, object)
