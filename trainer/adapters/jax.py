"""JAX, on one host or many: batches as global arrays. It does not import torch."""

import os
from collections import defaultdict
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from tokenreel.errors import require
from tokenreel.stream.read.widen import IGNORED
from tokenreel.trainer.adapters.fixed import Fixed, fixed, for_fixed
from tokenreel.trainer.batch import Batch, with_attributes
from tokenreel.trainer.batches import Batches
from tokenreel.trainer.loader import Loader

__all__ = ["ShardedLoader"]


class ShardedLoader(Loader):
    """A Loader whose batches are int32 arrays of (all hosts' rows, seq_len), on `sharding`.

    The keys are `input_ids`, `targets`, `position_ids` and `segment_ids`, or with `maxtext`,
    MaxText's. Sums over these arrays cover all hosts, so divide the loss by `step.loss_tokens`.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        *,
        sharding: Any,
        maxtext: bool = False,
        **arguments: Any,
    ) -> None:
        require(
            isinstance(sharding, jax.sharding.Sharding),
            f"sharding is {sharding!r}. Try NamedSharding(mesh, PartitionSpec('data')).",
        )
        own_parts, ranks = _row_parts(sharding)
        chosen = {"rank": ranks.index(own_parts), "world_size": len(ranks)}
        super().__init__(dataset, **for_fixed(arguments, **chosen))
        self._arguments |= {"sharding": sharding, "maxtext": maxtext}
        self._delivery.make = _Spreader(sharding, own_parts, len(ranks), maxtext).make

    def _like_this(self, **arguments: Any) -> Self:
        return type(self)(**self._arguments | arguments)


class _Spreader(NamedTuple):
    sharding: Any
    own_parts: tuple[int, ...]
    world_size: int
    maxtext: bool

    def make(self, batches: Batches, step: int, place: int) -> Batch:
        batch = batches.make(step, place)
        arrays = _named(fixed(batch, batches.batch_rows, batches.settings), self.maxtext)
        batch._segments = None  # they are this process's, and not those of the global arrays
        return with_attributes(Batch({k: self._spread(v) for k, v in arrays.items()}), batch)

    def _spread(self, own: Any) -> Any:
        """This process's rows, as its part of the global array."""
        parts = len(self.own_parts)
        part_rows, spare = divmod(len(own), parts)
        require(
            not spare,
            f"the sharding cuts this process's {len(own)} rows of a batch into {parts} parts. "
            f"Make them a multiple of {parts}, with global_batch_size or micro_batch_size.",
        )
        own = own.astype(np.int32).reshape(parts, part_rows, -1)
        shape = parts * part_rows * self.world_size, own.shape[2]

        def shard(index: tuple[slice, slice]) -> Any:
            rows, columns = index
            return own[self.own_parts.index((rows.start or 0) // part_rows), :, columns]

        return jax.make_array_from_callback(shape, self.sharding, shard)


def _row_parts(sharding: Any) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The parts of a batch's rows that this process holds, and those that each rank does.

    Processes that hold the same rows, as under tensor parallelism, are one rank.
    """
    size = len(sharding.device_set)
    part_rows = sharding.shard_shape((size, size))[0]
    held = defaultdict(set)
    for device, (rows, _) in sharding.devices_indices_map((size, size)).items():
        held[device.process_index].add((rows.start or 0) // part_rows)
    by_process = {process: tuple(sorted(parts)) for process, parts in held.items()}
    ranks = sorted(set(by_process.values()))
    require(
        jax.process_index() in held
        and {len(parts) * len(ranks) for parts in ranks} == {size // part_rows},
        "this sharding does not give the processes equal shares of a batch's rows. Use a mesh "
        "of all their devices, in which each has the same rows as another, or none of them.",
    )
    return by_process[jax.process_index()], ranks


def _named(batch: Fixed, maxtext: bool) -> dict[str, Any]:
    if not maxtext:
        keys = "input_ids", "targets", "position_ids", "segment_ids"
        return dict(zip(keys, batch, strict=True))
    scored = batch.targets != IGNORED
    return {
        "inputs": batch.inputs,
        "inputs_position": batch.positions,
        "inputs_segmentation": batch.segments,
        "targets": np.where(scored, batch.targets, 0),
        "targets_position": batch.positions,
        "targets_segmentation": np.where(scored, batch.segments, 0),
    }
