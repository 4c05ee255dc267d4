"""Finds this process's rank, and makes sure that ranks do not read the same rows."""

import os
import socket
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from tokenreel.errors import MismatchError, TokenreelError, UsageError
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.select.share import Share
from tokenreel.values import digest, plain

T = TypeVar("T")

# Launchers that start several tasks without setting RANK: the task count, and the task's number.
_LAUNCHERS = {
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
    "SLURM_NTASKS": "SLURM_PROCID",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
}


class Ranks:
    """This process's share of each step, and the processes that it can compare notes with."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any) -> None:
        data = sys.modules.get("torch.utils.data")
        if data and data.get_worker_info():
            raise misuse("inside a DataLoader worker")
        self._given, self._group = (rank, world_size), _process_group(group)
        self.share = self._find()

    def check_unchanged(self) -> None:
        if (share := self._find()) != self.share:
            raise UsageError(
                f"this Loader was made as rank {self.share.rank} of {self.share.world_size}, but "
                f"the process is now rank {share.rank} of {share.world_size}. Make it after "
                "initializing torch.distributed."
            )

    def agree(self, plan: Plan, others: dict[str, Any], pinned_now: bool) -> Plan:
        """Compare with the other ranks, on the plan and `others`. Gives the plan to read.

        `pinned_now` says that the plan pins however much of a build existed when this rank looked.
        """
        if not self._in_touch():
            if pinned_now and self.share.world_size > 1:
                raise UsageError(
                    "with allow_unfinished=True, each rank may pin a different part of the build. "
                    "Initialize torch.distributed, or give every rank one state_dict() to load."
                )
            return plan
        if pinned_now:
            first = self.first_decides(lambda: plan)
            plan = first if first.settings == plan.settings else plan

        mine = plain(plan.settings)
        mine["row_ids"] = mine["row_ids"] and digest(mine["row_ids"])[:12]
        mine["sources"] = digest(plan.names)[:12]
        mine["the data's digest"] = digest([(pin.digest, pin.build) for pin in plan.pins])[:12]
        mine["the phases' digest"] = digest(plan.phases)[:12]
        mine |= others
        # Thousands of ranks exchange a hash each. The details follow only if those differ.
        ranks, hashes = zip(*self._gather((self.share.rank, digest(mine))), strict=True)
        if len(set(hashes)) > 1:
            other = next(rank for rank, value in enumerate(hashes) if value != hashes[0])
            everyone = self._gather(mine if self._own_rank() in (0, other) else None)
            ours, theirs = everyone[0], everyone[other]
            key = next(key for key in ours | theirs if ours.get(key) != theirs.get(key))
            raise MismatchError(
                f"ranks disagree: {key} is {ours.get(key)!r:.300} on rank 0 and "
                f"{theirs.get(key)!r:.300} on rank {other}. Give every rank the same data, "
                "settings, checkpoint and amendments."
            )
        if len(set(ranks)) < self.share.world_size:
            raise MismatchError(
                "two processes were given the same rank, so they would read the same rows. Leave "
                "out `rank` and `world_size` to take them from torch.distributed."
            )
        return plan

    def first_decides(self, decide: Callable[[], T]) -> T:
        """What `decide` gives or raises on the first rank, on all of them."""
        if not self._in_touch():
            return decide()
        outcome: list[Any] = [None]
        if self._own_rank() == 0:
            try:
                outcome[0] = decide()
            except TokenreelError as error:
                outcome[0] = error
        first = 0 if self._group is None else _distributed().get_global_rank(self._group, 0)
        _distributed().broadcast_object_list(outcome, first, self._group)
        if isinstance(outcome[0], TokenreelError):
            raise outcome[0]
        decided: T = outcome[0]
        return decided

    def _find(self) -> Share:
        rank, world_size = self._given
        if self._group is not None:
            found = Share(self._group.rank(), self._group.size())
        elif rank is not None and world_size is not None:
            return Share(rank, world_size)
        else:
            found = Share() if world_size == 1 else _launched_share()
        if rank not in (None, found.rank) or world_size not in (None, found.world_size):
            raise UsageError("give both `rank` and `world_size`, or a `group`, or none of them.")
        return found

    def _in_touch(self) -> bool:
        """Whether the other ranks can be reached. If not, they are taken on trust."""
        size, distributed = self.share.world_size, _distributed()
        return size > 1 and bool(distributed) and distributed.get_world_size(self._group) == size

    def _own_rank(self) -> int:
        return int(_distributed().get_rank(self._group))

    def _gather(self, value: object) -> list[Any]:
        values = [None] * self.share.world_size
        _distributed().all_gather_object(values, value, self._group)
        return values


def _process_group(group: Any) -> Any:
    """The data-parallel group, from itself or from a device mesh."""
    if group is None:
        return None
    if hasattr(group, "get_group"):
        if group.ndim > 1:
            raise UsageError(
                f"this mesh has the dimensions {group.mesh_dim_names or group.ndim}. Give the "
                "data-parallel one alone, such as mesh['dp']; flatten it first if it has two parts."
            )
        group = group.get_group()
    if not (distributed := _distributed()) or not isinstance(group, distributed.ProcessGroup):
        raise UsageError(
            f"group is {group!r}. Give this process's data-parallel ProcessGroup or DeviceMesh."
        )
    return group


def _launched_share() -> Share:
    if group := _distributed():
        return Share(group.get_rank(), group.get_world_size())
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal():
        if (tasks := os.environ.get("SLURM_STEP_NUM_TASKS", "")).isdecimal() and int(tasks) > int(
            world_size
        ):
            raise UsageError(
                f"srun started {tasks} tasks but WORLD_SIZE is {world_size}, so they would read "
                "the same rows. Launch them as one job, or pass `rank` and `world_size`."
            )
        return Share(int(rank), int(world_size))
    if rank not in ("", "0") or world_size not in ("", "1"):
        raise UsageError(
            f"the environment has RANK={rank!r} and WORLD_SIZE={world_size!r}, so this process's "
            "share is unknown. Set both, or pass `rank` and `world_size`."
        )
    for count, number in _LAUNCHERS.items():
        if os.environ.get(count, "1") != "1":
            raise UsageError(
                f"{count} is {os.environ[count]} but this task's rank is unknown, so every task "
                "would read the same rows. Initialize torch.distributed first, or set "
                f"RANK=${number} and WORLD_SIZE=${count}."
            )
    return Share()


def job_name(share: Share) -> str:
    """What the ranks of one job have in common, as far as the environment tells."""
    if share.world_size == 1:
        return f"{socket.gethostname()} {os.getpid()}"
    return " ".join(
        os.environ.get(key, "") for key in ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")
    )


def misuse(where: str) -> UsageError:
    return UsageError(
        f"a Loader cannot be used {where}: each copy would repeat the same rows. It already "
        "batches and reads ahead, so iterate over it directly, in the process that made it."
    )


def _distributed() -> Any:
    """torch.distributed if it is in use. If it has not been imported, it is not."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
