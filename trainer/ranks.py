"""Finds this process's rank, and makes sure that ranks do not read the same rows."""

import os
import socket
import sys
from typing import Any

from tokenreel.errors import MismatchError, UsageError
from tokenreel.stream.plan import Plan
from tokenreel.stream.selection import Share
from tokenreel.values import digest, plain

# Launchers that start several tasks without setting RANK: the task count, and the task's number.
_LAUNCHERS = {
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
    "SLURM_NTASKS": "SLURM_PROCID",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
}


def find_share(rank: int | None, world_size: int | None) -> Share:
    if rank is not None and world_size is not None:
        return Share(rank, world_size)
    if rank is None and world_size == 1:
        return Share()
    found = _launched_share()
    if rank not in (None, found.rank) or world_size not in (None, found.world_size):
        raise UsageError("give both `rank` and `world_size`, or neither.")
    return found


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


def refuse_dataloader_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info():
        raise misuse("inside a DataLoader worker")


def misuse(where: str) -> UsageError:
    return UsageError(
        f"a Loader cannot be used {where}: each copy would repeat the same rows. It already "
        "batches and reads ahead, so iterate over it directly, in the process that made it."
    )


def agree(plan: Plan, others: dict[str, Any], share: Share, pinned_now: bool) -> Plan:
    """Compare with the other ranks, on the plan and `others`. Gives the plan to read.

    `pinned_now` says that the plan pins however much of a build existed when this rank looked.
    """
    group = _distributed()
    if share.world_size == 1 or not group or group.get_world_size() != share.world_size:
        if pinned_now and share.world_size > 1:
            raise UsageError(
                "with allow_unfinished=True, each rank may pin a different part of the build. "
                "Initialize torch.distributed, or give every rank one state_dict() to load."
            )
        return plan
    if pinned_now:
        first = [plan]
        group.broadcast_object_list(first, src=0)
        plan = first[0] if first[0].settings == plan.settings else plan

    mine = plain(plan.settings) | others
    mine["row_ids"] = mine["row_ids"] and digest(mine["row_ids"])[:12]
    mine["sources"] = digest(plan.names)[:12]
    mine["the data's digest"] = digest([(pin.digest, pin.build) for pin in plan.pins])[:12]
    mine["the weights' digest"] = digest(plan.phases)[:12]
    # Thousands of ranks exchange a hash each. The details follow only if those differ.
    ranks, hashes = zip(*_gather(group, (share.rank, digest(mine))), strict=True)
    if len(set(hashes)) > 1:
        other = next(rank for rank, value in enumerate(hashes) if value != hashes[0])
        everyone = _gather(group, mine if group.get_rank() in (0, other) else None)
        key = next(key for key in mine if everyone[0][key] != everyone[other][key])
        raise MismatchError(
            f"ranks disagree: {key} is {everyone[0][key]!r} on rank 0 and "
            f"{everyone[other][key]!r} on rank {other}. Give every rank the same data, settings "
            "and checkpoint."
        )
    if len(set(ranks)) < len(ranks):
        raise MismatchError(
            "two processes were given the same rank, so they would read the same rows. Leave out "
            "`rank` and `world_size` to take them from torch.distributed."
        )
    return plan


def _gather(group: Any, value: object) -> list[Any]:
    values = [None] * group.get_world_size()
    group.all_gather_object(values, value)
    return values


def _distributed() -> Any:
    """torch.distributed if it is in use. If it has not been imported, it is not."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
