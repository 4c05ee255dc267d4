"""Finds this process's rank, and refuses a launch in which ranks would read the same rows."""

import os
import socket
import sys
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tokenreel.errors import UsageError
from tokenreel.stream.plan.plan import Plan
from tokenreel.stream.select.share import Share
from tokenreel.values import digest

if TYPE_CHECKING:
    from tokenreel.trainer.ranks.group import Group

# Launchers that start several tasks without setting RANK: the task count, and the task's number.
_LAUNCHERS = {
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
    "SLURM_NTASKS": "SLURM_PROCID",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
}


class Ranks:
    """This process's share of each step, and the processes that it can compare notes with."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any, device: Any) -> None:
        data = sys.modules.get("torch.utils.data")
        if data and data.get_worker_info():
            raise misuse("inside a DataLoader worker")
        self._given = rank, world_size
        self._group = _process_group(group)
        self._device = device
        self.chosen = group is not None or world_size is not None  # by the program, not the launch
        self.share = self._find()

    def check_unchanged(self) -> None:
        if (share := self._find()) != self.share:
            raise UsageError(
                f"this Loader was made as rank {self.share.rank} of {self.share.world_size}, but "
                f"the process is now rank {share.rank} of {share.world_size}. Make it after "
                "initializing torch.distributed or jax.distributed."
            )

    def group(self) -> "Group | None":
        """The other ranks, if there are any and they can be reached."""
        size = self.share.world_size
        distributed = _distributed()
        if size > 1 and distributed and distributed.get_world_size(self._group) == size:
            from tokenreel.trainer.ranks.group import Group

            return Group(self._group, self._device)
        return None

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
    if (share := _jax_share()).world_size > 1:
        return share
    rank = os.environ.get("RANK", "")
    world_size = os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal():
        tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
        if tasks.isdecimal() and int(tasks) > int(world_size):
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


def _jax_share() -> Share:
    """Asking JAX would start it, so it is asked only if the program has done that already."""
    jax = sys.modules.get("jax")
    bridge = sys.modules.get("jax._src.xla_bridge")
    if (
        jax
        and bridge
        and (bridge.distributed.global_state.client or bridge.backends_are_initialized())
    ):
        return Share(jax.process_index(), jax.process_count())
    return Share()


def job_name(share: Share) -> str:
    """What the ranks of one job have in common, as far as the environment tells."""
    if share.world_size == 1:
        return f"{socket.gethostname()} {os.getpid()}"
    keys = "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"
    one_host = os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1")
    host = socket.gethostname() if one_host else ""
    return " ".join([host, *(os.environ.get(key, "") for key in keys)])


def run_name(share: Share, dataset: str, plan: Plan) -> str:
    """What the ranks of one run have in common. An amendment does not change it."""
    settings = replace(plan.settings, row_ids=None, cut_conversations=False)
    return digest([job_name(share), dataset, settings])[:8]


def misuse(where: str) -> UsageError:
    return UsageError(
        f"a Loader cannot be used {where}: each copy would repeat the same rows. It already "
        "batches and reads ahead, so iterate over it directly, in the process that made it."
    )


def _distributed() -> Any:
    """torch.distributed if it is in use. If it has not been imported, it is not."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
