"""A run's folder: one atomic checkpoint, and a line of metrics for each step."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from tokenreel.errors import DataError
from tokenreel.store.files import sync


class RunFolder:
    """Every rank reads it. Only the one with `writes` set changes it."""

    def __init__(self, path: Path, writes: bool) -> None:
        self._checkpoint, self._metrics = path / "checkpoint.pt", path / "metrics.jsonl"
        self._writes = writes
        path.mkdir(parents=True, exist_ok=True)

    def load(self) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        try:
            saved = torch.load(self._checkpoint, map_location="cpu", weights_only=True)
            return {key: saved[key] for key in ("shape", "model", "optimizer", "loader")}
        except Exception:  # torch raises many kinds for a damaged file
            raise DataError(
                f"{self._checkpoint} is damaged, or is not from `tokenreel train`. Restore it, or "
                "use another --out."
            ) from None

    def save(self, state: dict[str, Any]) -> None:
        """Model, optimizer and cursor are in one file, so a kill leaves all old or all new."""
        if not self._writes:
            return
        draft = self._checkpoint.with_suffix(".part")
        with draft.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._checkpoint)
        sync(self._checkpoint.parent)

    def rewind(self, step: int) -> None:
        """Drop the metrics of steps that will be run again, and any line that a kill cut short."""
        if not self._writes or not self._metrics.exists():
            return
        with self._metrics.open("r+b") as file:
            kept = 0
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] >= step:
                    break
                kept += len(line)
            file.truncate(kept)

    def record(self, metrics: dict[str, Any]) -> None:
        if self._writes:
            with self._metrics.open("a") as file:
                file.write(json.dumps(metrics) + "\n")
