"""The other ranks, reached through torch.distributed."""

import contextlib
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from tokenreel.stream.select.share import Share
from tokenreel.trainer.ranks.roll_call import roll_call

T = TypeVar("T")

_WITHOUT_A_STORE = ("mpi", "fake")


class Group:
    """The processes that share a loader's steps. Every method is a collective call.

    `device` is the loader's. NCCL would otherwise use the current GPU, which may be another rank's.
    """

    def __init__(self, group: Any, device: torch.device | None) -> None:
        self._given = group
        self._gpu = device if device is not None and device.type == "cuda" else None
        self.member = Share(self._group.rank(), self._group.size())

    def meet(self, purpose: str, timeout: float) -> None:
        """Wait for all of them. If some do not come, raise an error that names those."""
        if dist.get_backend(self._group) not in _WITHOUT_A_STORE:
            store = dist.distributed_c10d._get_process_group_store(self._group)
            roll_call(PrefixStore(str(self._first()), store), self.member, purpose, timeout)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.member.world_size
        with self._on_device():
            dist.all_gather_object(values, value, self._group)
        return values

    def from_first(self, value: T) -> T:
        values = [value]
        with self._on_device():
            dist.broadcast_object_list(values, self._first(), self._group)
        return values[0]

    def total(self, count: int) -> int:
        """On the CPU if the group can, so that it need not wait for the GPU."""
        kinds = [device.type for device in self._group._device_types]
        with self._on_device():
            tensor = torch.tensor(count, device="cpu" if "cpu" in kinds or not kinds else kinds[0])
            dist.all_reduce(tensor, group=self._group)
        return int(tensor)

    @property
    def _group(self) -> Any:
        """The default one is never kept, since an error's traceback may keep this object.

        A group that outlives destroy_process_group() has threads that can abort the exit.
        """
        return self._given or dist.distributed_c10d._get_default_group()

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self._gpu) if self._gpu else contextlib.nullcontext()

    def _first(self) -> int:
        return dist.get_global_rank(self._group, 0)
