"""Makes `document_mask` hold in transformers' models, where restarting positions may not do."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from tokenreel.errors import require
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.loader import Loader

_ATTENTION = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_PROBE_LENGTH = 4

Shape = Callable[[Batch], Batch]


def isolate(loader: Loader, models: Iterable[nn.Module]) -> Shape:
    """Turn off the models' caches. Gives what must be done to each batch."""
    if not loader.settings.document_mask:
        return _unchanged
    configs = list(_configs(models))
    for config in configs:
        if getattr(config, "use_cache", False):  # with a cache, positions are not looked at
            config.use_cache = False
    # FlashAttention finds boundaries only in a batch of one row. Convolutions and recurrent
    # layers never look at positions.
    flash = any("flash" in str(config._attn_implementation) for config in configs)
    if flash or any(map(_is_hybrid, configs)):
        return Batch.flattened
    return _unchanged


def check_isolated(model: nn.Module, shape: Shape, device: torch.device) -> None:
    """Refuse a model whose logits for a document change with the one before it in its row."""
    start = _PROBE_LENGTH
    positions = torch.arange(_PROBE_LENGTH, device=device).repeat(2, 2)  # two rows of two documents
    probe = Batch(input_ids=positions, position_ids=positions)
    probe._segments = np.full(4, _PROBE_LENGTH)
    inputs = dict(shape(probe))

    def logits_with_changed(tokens: slice) -> torch.Tensor:
        input_ids = inputs["input_ids"].clone()
        input_ids[0, tokens] += 1
        logits: torch.Tensor = model(**inputs | {"input_ids": input_ids})["logits"]
        return logits[0, start:]

    was_training = model.training
    with torch.no_grad():
        model.eval()
        usual = logits_with_changed(slice(0))
        leak = (logits_with_changed(slice(start)) - usual).abs().max()
        model.train(was_training)
    rounding = 1e-5
    for name, weights in model.named_parameters():
        if "expert" in name and weights.is_floating_point():  # other neighbours round differently
            rounding = max(rounding, 4 * torch.finfo(weights.dtype).eps)
    require(
        leak <= rounding * usual.abs().max(),
        f"this model lets documents see each other, in spite of document_mask: changing one moved "
        f"the next one's logits by {float(leak):.2g}. Use attention or kernels that honour "
        "boundaries, or layout='documents' without document_mask. If your loss masks attention by "
        "itself, set trainer.checks_isolation = False.",
    )


def _unchanged(batch: Batch) -> Batch:
    return batch


def _configs(models: Iterable[nn.Module]) -> Iterator[Any]:
    """Those of any transformers models, however they are wrapped."""
    found = (vars(module).get("config") for model in models for module in model.modules())
    return iter({id(c): c for c in found if hasattr(c, "_attn_implementation")}.values())


def _is_hybrid(config: Any) -> bool:
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    return bool(set(kinds or ()) - _ATTENTION)
