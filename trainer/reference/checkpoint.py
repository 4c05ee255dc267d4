"""A run's folder: one atomic checkpoint, and a line of metrics for each step."""

import json
from pathlib import Path
from typing import Any

import torch

from tokenreel.errors import DataError, UsageError
from tokenreel.store.files import replacing
from tokenreel.trainer.saved.states import CHECKPOINT, hold


class RunFolder:
    """Every rank reads it. Only the one with `writes` set changes it."""

    def __init__(self, path: Path, writes: bool) -> None:
        self._checkpoint, self._metrics = path / CHECKPOINT, path / "metrics.jsonl"
        self._writes = writes
        path.mkdir(parents=True, exist_ok=True)
        self._lock = hold(path) if writes else None

    def load(self) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        try:
            saved = torch.load(self._checkpoint, map_location="cpu", weights_only=True)
            return {
                key: saved[key]
                for key in ("shape", "schedule", "model", "optimizer", "loader", "digest")
            }
        except Exception:  # torch raises many kinds for a damaged file
            raise DataError(
                f"{self._checkpoint} is damaged, or is not from `tokenreel train`. Restore it, or "
                "use another --out."
            ) from None

    def save(self, state: dict[str, Any]) -> None:
        """Model, optimizer and cursor are in one file, so a kill leaves all old or all new."""
        if self._writes:
            with replacing(self._checkpoint) as file:
                torch.save(state, file)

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
