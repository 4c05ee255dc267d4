"""Puts a batch's arrays where the caller wants them."""

import importlib.util
from collections.abc import Callable
from typing import Any

from tokenreel.errors import UsageError
from tokenreel.extras import needs

Convert = Callable[[Any], Any]


def converter(device: Any) -> Convert | None:
    """How arrays become what the caller wants. None leaves them as numpy."""
    if device == "numpy" or (device is None and not importlib.util.find_spec("torch")):
        return None
    with needs("train"):
        import torch
    try:
        target = torch.device("cpu" if device is None else device)
        target = torch.empty(0, device=target).device  # also fixes "cuda" to the current GPU
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"cannot use device {device!r} ({reason}). Try 'cpu' or 'numpy'."
        ) from None
    if target.type == "cpu":
        return torch.from_numpy
    pinned = target.type == "cuda"

    def convert(value: Any) -> Any:
        tensor = torch.from_numpy(value)
        # Each batch has its own pinned memory, which torch reuses only after the copy is done.
        return (tensor.pin_memory() if pinned else tensor).to(target, non_blocking=pinned)

    return convert
