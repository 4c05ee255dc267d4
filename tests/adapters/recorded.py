"""Runs an example, noting each batch that is trained on, and dies in a chosen step.

recorded.py LOG STOP EXAMPLE ARGUMENTS...
"""

import json
import os
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path[0] = str(Path(__file__).parents[2])
if "torchtitan" in sys.argv[3]:
    from tests.adapters.support import let_torchtitan_import

    let_torchtitan_import()

log, stop = sys.argv[1:3]
calls = 0


def note(module, inputs):
    """Every example's first layer embeds the batch's tokens."""
    global calls
    if isinstance(module, torch.nn.Embedding) and module.num_embeddings == 261:
        calls += 1
        if calls == int(stop):
            dist.barrier()
            os._exit(1)
        with open(f"{log}-{os.environ['RANK']}", "a") as file:
            print(json.dumps([inputs[0].tolist(), module.weight.sum().item()]), file=file)


torch.nn.modules.module.register_module_forward_pre_hook(note)
del sys.argv[:3]
runpy.run_path(sys.argv[0], run_name="__main__")
sys.stdout.flush()
os._exit(0)  # the framework may still have its group, whose threads can abort an ordinary exit
