"""The training loop. It runs alone, or on several ranks under torchrun."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tokenreel.errors import MismatchError, TokenreelError, UsageError
from tokenreel.stream.inspect.digest import MODULUS, as_text
from tokenreel.stream.plan.sources import named_sources
from tokenreel.stream.settings import Settings
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.devices import converter
from tokenreel.trainer.loader import Loader
from tokenreel.trainer.reference.checkpoint import RunFolder
from tokenreel.trainer.reference.model import Model, Shape, token_losses
from tokenreel.trainer.reference.validation import Validation
from tokenreel.wire.security import Security

log = logging.getLogger("tokenreel")


class Options(NamedTuple):
    dataset: str
    server: str | None
    security: Security
    timeout: float
    out: Path
    max_steps: int
    micro_batch_size: int | None
    device: str | None
    dim: int
    layers: int
    heads: int
    learning_rate: float
    log_every: int
    checkpoint_every: int
    validate_every: int
    validation_rows: int


def train(settings: Settings, options: Options) -> None:
    if options.dim % (2 * options.heads):
        raise UsageError(
            f"--dim must be a multiple of twice --heads, which is {2 * options.heads}."
        )
    if settings.width < 2:
        raise UsageError("a row of one token predicts nothing. Use a longer --seq-len, or --shift.")
    with _process_group(options.device) as device:
        _Trainer(settings, options, device).run()


class _Trainer:
    def __init__(self, settings: Settings, options: Options, device: torch.device) -> None:
        self._options, self._device = options, device
        self._loader = self._open_loader(settings, options.max_steps)
        sources = len(named_sources(settings) or self._loader.info.sources)
        rows = max(options.validation_rows, sources)  # each gives at least one
        self._validation = Validation(self._open_loader, settings, rows, self._total)
        self._folder = RunFolder(
            options.out, writes=not dist.is_initialized() or dist.get_rank() == 0
        )
        self._waited, self._digest = 0.0, 0  # of every step so far, over all ranks
        self._schedule = {"learning_rate": options.learning_rate, "max_steps": options.max_steps}

        torch.manual_seed(settings.seed)
        vocab_size = max(self._loader.info.vocab_size, (settings.pad_id or 0) + 1)
        self._shape = Shape(vocab_size, options.dim, options.layers, options.heads)
        self._model = Model(self._shape).to(device)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), betas=(0.9, 0.95))
        self._resume()
        self._wrapped: nn.Module = self._model
        if dist.is_initialized():
            # DDP regroups its buckets after the first step, which would change the order of sums
            # at a resume. Looking for unused parameters switches that off.
            self._wrapped = DistributedDataParallel(
                self._model, find_unused_parameters=dist.get_world_size() > 2
            )

    def run(self) -> None:
        options, loader = self._options, self._loader
        sums = torch.zeros(2, device=self._device)  # this step's loss, and its targets
        started, first_step, digest = time.perf_counter(), loader.step, 0
        for batch in self._timed(loader.forever()):
            sums += self._accumulate(batch)
            digest += batch.digest
            if not batch.ends_step:
                continue
            high, low = self._total(torch.tensor(divmod(digest, 2**32))).tolist()
            self._digest, digest = (self._digest + high * 2**32 + low) % MODULUS, 0
            loss, tokens = self._total(sums).tolist()
            self._update(batch.step, tokens)
            seconds = time.perf_counter() - started
            metrics = {
                "step": batch.step,
                "loss": loss / max(tokens, 1),
                "tokens_per_second": round(tokens / seconds),
                "data_wait": round(self._waited / seconds, 5),
                "digest": as_text(self._digest),
            }
            if not math.isfinite(loss):
                raise TokenreelError(
                    f"the loss is {loss} at step {batch.step}. Lower --learning-rate."
                )
            last = loader.finished
            if last or loader.step % options.validate_every == 0:
                metrics |= self._validation.measure(self._model)
            self._folder.record(metrics)
            if (
                last
                or "validation_loss" in metrics
                or (batch.step - first_step) % options.log_every == 0
            ):
                log.info(_described(metrics))
            if last or loader.step % options.checkpoint_every == 0:
                self._save()
            sums.zero_()
            started, self._waited = time.perf_counter(), 0.0
        if loader.step > first_step and not last:  # a followed build ran out
            self._save()
        log.info("finished after %d steps, with the digest %s", loader.step, as_text(self._digest))

    def _accumulate(self, batch: Batch) -> Tensor:
        """Add the gradient of the summed loss. A sum, unlike a mean, is finite on filler."""
        quiet = isinstance(self._wrapped, DistributedDataParallel) and not batch.ends_step
        with self._wrapped.no_sync() if quiet else contextlib.nullcontext():  # type: ignore[operator]
            losses, scored = token_losses(self._wrapped, batch)
            loss = losses.sum()
            loss.backward()
        return torch.stack([loss.detach(), scored.sum()])

    def _update(self, step: int, tokens: float) -> None:
        ranks = dist.get_world_size() if dist.is_initialized() else 1  # DDP has divided by this
        for parameter in self._model.parameters():
            assert parameter.grad is not None
            parameter.grad *= ranks / max(tokens, 1)
        nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        total = self._options.max_steps
        warmup = min((step + 1) / max(total // 20, 1), 1)
        decay = 0.55 + 0.45 * math.cos(math.pi * step / total)
        for group in self._optimizer.param_groups:
            group["lr"] = self._options.learning_rate * warmup * decay
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _save(self) -> None:
        self._folder.save(
            {
                "shape": self._shape._asdict(),
                "schedule": self._schedule,
                "model": self._model.state_dict(),
                "optimizer": self._optimizer.state_dict(),
                "loader": self._loader.state_dict(),
                "digest": as_text(self._digest),
                "world_size": dist.get_world_size() if dist.is_initialized() else 1,
            }
        )

    def _resume(self) -> None:
        if saved := self._folder.load():
            self._loader.load_state_dict(saved["loader"])
            if saved["shape"] != self._shape._asdict():
                raise MismatchError(
                    f"cannot resume: the model was {saved['shape']} in the checkpoint and is "
                    f"{self._shape._asdict()} now. Use the saved shape, or another --out."
                )
            if saved["schedule"] != self._schedule:
                log.warning(
                    "the learning rate's schedule was %s and is now %s",
                    saved["schedule"],
                    self._schedule,
                )
            self._model.load_state_dict(saved["model"])
            self._optimizer.load_state_dict(saved["optimizer"])
            self._digest = int(saved["digest"], 16)
            log.info("resumed at step %d", self._loader.step)
        self._folder.rewind(self._loader.step)

    def _open_loader(self, settings: Settings, max_steps: int | None = None) -> Loader:
        options = self._options
        return Loader(
            options.dataset,
            server=options.server,
            settings=settings,
            micro_batch_size=options.micro_batch_size,
            max_steps=max_steps,
            device=self._device,
            timeout=options.timeout,
            token=options.security.token,
            tls=options.security.tls,
        )

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def _total(self, tensor: Tensor) -> Tensor:
        if dist.is_initialized():
            tensor = tensor.to(self._device, copy=True)
            dist.all_reduce(tensor)
        return tensor


@contextlib.contextmanager
def _process_group(name: str | None) -> Iterator[torch.device]:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if not converter(name):  # also refuses a device that this machine lacks
        raise UsageError("training needs a torch device. Use cpu or cuda.")
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if "MASTER_ADDR" not in os.environ:
        raise UsageError("WORLD_SIZE is set but MASTER_ADDR is not. Start the ranks with torchrun.")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if dist.get_rank():
        log.setLevel(logging.WARNING)
    yield device
    dist.barrier()
    dist.destroy_process_group()


def _described(metrics: dict[str, Any]) -> str:
    text = (
        f"step {metrics['step']}  loss {metrics['loss']:.4f}  "
        f"{metrics['tokens_per_second']:,} tokens/s  {metrics['data_wait']:.1%} waiting for data"
    )
    if "validation_loss" not in metrics:
        return text
    parts = ", ".join(
        f"{name} {loss:.4f}" for name, loss in metrics["validation_by_source"].items()
    )
    return f"{text}  validation loss {metrics['validation_loss']:.4f} ({parts})"
