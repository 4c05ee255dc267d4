"""The other ranks, reached through torch.distributed."""

from typing import Any, TypeVar

from tokenreel.stream.select.share import Share
from tokenreel.trainer.ranks.roll_call import roll_call

T = TypeVar("T")

_WITHOUT_A_STORE = ("mpi", "fake")


class Group:
    """The processes that share a loader's steps. Every method is a collective call."""

    def __init__(self, distributed: Any, group: Any) -> None:
        self._distributed = distributed
        self._group = distributed.group.WORLD if group is None else group
        self.member = Share(self._group.rank(), self._group.size())

    def meet(self, purpose: str, timeout: float) -> None:
        """Wait for all of them. If some do not come, raise an error that names those."""
        if self._distributed.get_backend(self._group) not in _WITHOUT_A_STORE:
            store = self._distributed.distributed_c10d._get_process_group_store(self._group)
            own = self._distributed.PrefixStore(str(self._first()), store)
            roll_call(own, self.member, purpose, timeout)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.member.world_size
        self._distributed.all_gather_object(values, value, self._group)
        return values

    def from_first(self, value: T) -> T:
        values = [value]
        self._distributed.broadcast_object_list(values, self._first(), self._group)
        return values[0]

    def _first(self) -> int:
        return int(self._distributed.get_global_rank(self._group, 0))
