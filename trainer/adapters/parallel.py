"""Fits a loader to the ranks and the device that accelerate has chosen, for Trainer too."""

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tokenreel.errors import require
from tokenreel.trainer.devices import device_for
from tokenreel.trainer.loader import Loader
from tokenreel.trainer.ranks.find import Ranks


class Parallelism(NamedTuple):
    """How many neighbouring processes hold one copy of the model, and so need the same rows."""

    tensor: int
    context: int  # these each have a part of every row, and their gradients are averaged

    @classmethod
    def of(cls, accelerator: Any, model_tensor_size: int | None = None) -> "Parallelism":
        config = getattr(accelerator, "parallelism_config", None)
        require(
            getattr(config, "sp_size", 1) == 1,
            "DeepSpeed's sequence parallelism regroups the rows of its ranks, which this adapter "
            "cannot follow. Use context parallelism.",
        )
        plugin = getattr(accelerator.state, "deepspeed_plugin", None)
        deepspeed = plugin.deepspeed_config.get("tensor_parallel", {}) if plugin else {}
        sizes = model_tensor_size, deepspeed.get("autotp_size"), getattr(config, "tp_size", 1)
        return cls(next(size for size in sizes if size), getattr(config, "cp_size", 1))


def fit(loader: Loader, accelerator: Any, parallelism: Parallelism) -> None:
    """Give a loader the data-parallel group and the GPU, unless the program gave it its own."""
    use_gpu(loader, accelerator.device)
    peers = parallelism.tensor * parallelism.context
    if peers == 1:
        return
    replicas = accelerator.num_processes // peers
    if not loader._delivery.ranks.chosen:
        _refit(loader, group=_data_parallel_group(peers, dist.group.WORLD))
    require(
        loader._pace.share.world_size == replicas,
        f"each copy of the model is spread over {peers} processes, so there are {replicas} "
        f"data-parallel ranks, and the loader has {loader._pace.share.world_size}. Leave out its "
        "`rank`, `world_size` and `group`.",
    )


def use_gpu(loader: Loader, device: torch.device) -> None:
    """Then it sends narrow tokens from pinned memory, where the framework would copy wide ones."""
    if device.type == "cuda" and loader._arguments["device"] is None:
        _refit(loader, device=device)


def _refit(loader: Loader, **changes: Any) -> None:
    arguments = loader._arguments = loader._arguments | changes
    device = device_for(arguments["device"])
    chosen = arguments["rank"], arguments["world_size"], arguments["group"]
    loader._delivery.refit(Ranks(*chosen, device.target), device)


@functools.cache
def _data_parallel_group(peers: int, world: Any) -> Any:
    """The processes that have the same part of the model as this one."""
    groups = [list(range(part, world.size(), peers)) for part in range(peers)]
    return dist.new_subgroups_by_enumeration(groups)[0]
