"""Validation loss, overall and for each source, weighted by real tokens."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tokenreel.errors import MismatchError, NotFoundError, UsageError
from tokenreel.stream.settings import Settings, batch_sizes
from tokenreel.trainer.loader import Loader
from tokenreel.trainer.reference.model import token_losses

log = logging.getLogger("tokenreel")

_SHARED = ("seq_len", "layout", "shift", "document_mask", "pad_id", "sources")


class Validation:
    """`open_loader` makes a loader from settings; `total` sums a tensor over the ranks."""

    def __init__(
        self,
        open_loader: Callable[[Settings], Loader],
        training: Settings,
        max_rows: int,
        total: Callable[[Tensor], Tensor],
    ) -> None:
        shared = {name: getattr(training, name) for name in _SHARED}
        shared["global_batch_size"] = batch_sizes(training)[-1]
        self._settings = Settings(**shared, split="validation", max_rows=max_rows)
        self._open_loader, self._total = open_loader, total
        self._loader: Loader | None = None

    def measure(self, model: nn.Module) -> dict[str, Any]:
        if not (loader := self._open()):
            return {}
        numbers: dict[str | None, int] = {name: i for i, name in enumerate(loader.sources)}
        sums = torch.zeros(2, len(numbers), dtype=torch.float64)
        with torch.no_grad():
            for batch in loader:
                losses, scored = token_losses(model, batch)
                rows = torch.stack([losses.sum(1), scored.sum(1)]).cpu().double()
                owners = [numbers.get(source, 0) for source in batch.sources]  # a filler adds zero
                sums.index_add_(1, torch.tensor(owners), rows)
        loss, tokens = self._total(sums)
        by_source = (loss / tokens.clamp(min=1)).tolist()
        return {
            "validation_loss": float(loss.sum() / tokens.sum().clamp(min=1)),
            "validation_by_source": dict(zip(loader.sources, by_source, strict=True)),
        }

    def _open(self) -> Loader | None:
        """There may be no such split, or not until a build that is being followed has finished."""
        if not self._loader:
            try:
                self._loader = self._open_loader(self._settings)
            except (NotFoundError, MismatchError, UsageError) as error:
                log.info("no validation loss: %s", error)
            if self._total(torch.tensor(float(self._loader is None))):  # all ranks, or none
                self._loader = None
        return self._loader
