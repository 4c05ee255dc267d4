"""A run's folder: its latest checkpoint, the last few before it, and each step's metrics.

checkpoint.pt, loader.json
checkpoints/step-000200/checkpoint.pt, loader.json
metrics.jsonl
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from tokenreel.errors import DataError, NotFoundError, UsageError
from tokenreel.store.files import replacing, sync
from tokenreel.trainer.saved.states import CHECKPOINT, hold, write_beside

_KEYS = ("shape", "schedule", "model", "optimizer", "loader", "digest")


def load_checkpoint(where: Path) -> dict[str, Any]:
    """From a file, or from a folder that has one."""
    path = where / CHECKPOINT if where.is_dir() else where
    if not path.exists():
        raise NotFoundError(f"there is no checkpoint at {path}. Check the path.")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return {key: saved[key] for key in _KEYS}
    except Exception:  # torch raises many kinds for a damaged file
        raise DataError(
            f"{path} is damaged, or is not from `tokenreel train`. Restore it, or name another."
        ) from None


class RunFolder:
    """Every rank reads it. Only the one with `writes` set changes it."""

    def __init__(self, path: Path, writes: bool, kept: int) -> None:
        self._checkpoint = path / CHECKPOINT
        self._earlier = path / "checkpoints"
        self._metrics = path / "metrics.jsonl"
        self._writes = writes
        self._kept = kept
        path.mkdir(parents=True, exist_ok=True)
        self._lock = hold(path) if writes else None

    def save(self, step: int, state: dict[str, Any]) -> None:
        """Model, optimizer and cursor are in one file, so a kill leaves all old or all new."""
        if not self._writes:
            return
        with replacing(self._checkpoint) as file:
            torch.save(state, file)
        write_beside(self._checkpoint, state["loader"])
        if self._kept:
            self._keep(self._earlier / f"step-{step:06}", state["loader"])

    def _keep(self, folder: Path, loader_state: dict[str, Any]) -> None:
        """Each is a run's folder of its own, so it can be explained, amended, or trained from."""
        draft = self._earlier / ".part"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        shutil.copyfile(self._checkpoint, draft / CHECKPOINT)  # a link would change with `cp`
        sync(draft / CHECKPOINT)
        write_beside(draft / CHECKPOINT, loader_state)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
        # By time, since a run that went back must not keep its abandoned steps instead.
        others = [
            one.parent for one in self._earlier.glob(f"step-*/{CHECKPOINT}") if one.parent != folder
        ]
        others.sort(
            key=lambda other: ((other / CHECKPOINT).stat().st_mtime_ns, other), reverse=True
        )
        for other in others[self._kept - 1 :]:
            shutil.rmtree(other, ignore_errors=True)

    def rewind(self, step: int) -> None:
        """Drop the metrics of steps that will be run again, and any line that a kill cut short."""
        if not self._writes or not self._metrics.exists():
            return
        with self._metrics.open("r+b") as file:
            kept = 0
            for line in file:
                if line.endswith(b"\n") and b'"data_wait":' not in line:
                    raise UsageError(f"{self._metrics} is another program's. Use another --out.")
                if not line.endswith(b"\n") or json.loads(line)["step"] >= step:
                    break
                kept += len(line)
            file.truncate(kept)

    def record(self, metrics: dict[str, Any]) -> None:
        if self._writes:
            with self._metrics.open("a") as file:
                file.write(json.dumps(metrics) + "\n")
