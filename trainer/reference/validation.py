"""Validation loss and bits per byte, overall and for each source."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tokenreel.errors import MismatchError, NotFoundError, UsageError
from tokenreel.trainer.loader import Loader
from tokenreel.trainer.reference.model import targets_of, token_losses

log = logging.getLogger("tokenreel")


class Validation:
    """Measures a model on the split that goes with a run. `total` sums a tensor over the ranks."""

    def __init__(self, training: Loader, max_rows: int, total: Callable[[Tensor], Tensor]) -> None:
        self._training = training
        self._max_rows = max_rows
        self._total = total
        self._loader: Loader | None = None

    def measure(self, model: nn.Module) -> dict[str, Any]:
        if not (loader := self._open()):
            return {}
        numbers: dict[str | None, int] = {name: i for i, name in enumerate(loader.sources)}
        sums = torch.zeros(4, len(numbers), dtype=torch.float64)
        with torch.no_grad():
            for batch in loader:
                losses, scored = token_losses(model, batch)
                sizes = self._token_bytes[targets_of(batch).clamp(min=0).cpu()] * scored.cpu()
                losses = losses.cpu().double()
                rows = torch.stack([losses, scored.cpu(), losses * (sizes > 0), sizes]).sum(2)
                owners = [numbers.get(source, 0) for source in batch.sources]  # a filler adds zero
                sums.index_add_(1, torch.tensor(owners), rows)
        loss, tokens, text_loss, text_bytes = self._total(sums)

        def ratios(overall: str, by_source: str, above: Tensor, below: Tensor) -> dict[str, Any]:
            each = (above / below.clamp(min=1)).tolist()
            return {
                overall: float(above.sum() / below.sum().clamp(min=1)),
                by_source: dict(zip(loader.sources, each, strict=True)),
            }

        metrics = ratios("validation_loss", "validation_by_source", loss, tokens)
        if text_bytes.any():
            bits = text_loss / math.log(2)
            metrics |= ratios("bits_per_byte", "bits_per_byte_by_source", bits, text_bytes)
        return metrics

    @functools.cached_property
    def _token_bytes(self) -> Tensor:
        """Special tokens have none, and so are left out of bits per byte."""
        if not self._training.info.tokenizer_sha256:  # it was imported without one
            return torch.zeros(self._training.info.vocab_size, dtype=torch.long)
        return torch.from_numpy(self._training.token_bytes())

    def _open(self) -> Loader | None:
        """There may be no such split, or not until a build that is being followed has finished."""
        training = self._training
        if self._loader and self._loader.seq_len != training.seq_len:
            self._loader.close()
            self._loader = None
        if not self._loader:
            sources = {*(training.settings.sources or training.info.sources), *training.sources}
            rows = max(self._max_rows, len(sources))  # each gives at least one
            try:
                # Rows stay apart, so that each one's loss goes to its own source.
                self._loader = training.held_out(
                    max_rows=rows, flatten=False, allow_unfinished=False
                )
            except (NotFoundError, MismatchError, UsageError) as error:
                log.info("no validation loss: %s", error)
            if self._total(torch.tensor(float(self._loader is None))):  # all ranks, or none
                self._loader = None
        return self._loader
