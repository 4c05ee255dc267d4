"""The training loop. It runs alone, or on several ranks under torchrun."""

import contextlib
import gc
import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, as DDP would, it keeps the process group for good
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tokenreel.errors import MismatchError, TokenreelError, UsageError
from tokenreel.stream.inspect.digest import MODULUS, as_text
from tokenreel.stream.settings import Settings
from tokenreel.trainer.batch import Batch
from tokenreel.trainer.devices import device_for
from tokenreel.trainer.loader import Loader
from tokenreel.trainer.reference.checkpoint import RunFolder, load_checkpoint
from tokenreel.trainer.reference.model import Model, Shape, token_losses
from tokenreel.trainer.reference.validation import Validation
from tokenreel.trainer.saved.states import CHECKPOINT
from tokenreel.trainer.step import Step
from tokenreel.wire.security import Security

T = TypeVar("T")

log = logging.getLogger("tokenreel")


class Options(NamedTuple):
    """The flags of `tokenreel train` that are not settings."""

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
    keep_checkpoints: int
    init_from: Path | None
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
        self._options = options
        self._device = device
        writes = not dist.is_initialized() or dist.get_rank() == 0
        saved = load_checkpoint(options.out) if (options.out / CHECKPOINT).exists() else None
        self._loader = Loader(
            options.dataset,
            server=options.server,
            settings=settings,
            state=saved["loader"] if saved else None,
            micro_batch_size=options.micro_batch_size,
            max_steps=options.max_steps,
            device=device,
            timeout=options.timeout,
            token=options.security.token,
            tls=options.security.tls,
        )
        self._validation = Validation(self._loader, options.validation_rows, self._total)
        self._folder = RunFolder(options.out, writes, options.keep_checkpoints)
        self._waited = 0.0  # for data, in this step
        self._digest = 0  # of every step so far, over all ranks
        self._schedule = {"learning_rate": options.learning_rate, "max_steps": options.max_steps}

        torch.manual_seed(settings.seed)
        vocab_size = max(self._loader.info.vocab_size, (settings.pad_id or 0) + 1)
        self._shape = Shape(vocab_size, options.dim, options.layers, options.heads)
        self._model = Model(self._shape).to(device)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), betas=(0.9, 0.95))
        if saved:
            self._resume(saved)
        elif options.init_from:
            self._take_weights(
                load_checkpoint(options.init_from), f"start from {options.init_from}"
            )
            log.info("starting from the weights of %s", options.init_from)
        self._folder.rewind(self._loader.step)
        self._wrapped = _distributed(self._model, device)

    def run(self) -> None:
        options = self._options
        loader = self._loader
        first_step = saved_at = loader.step
        started = time.perf_counter()
        for step in self._timed(loader.steps()):
            loss = self._learn(step)
            seconds = time.perf_counter() - started
            metrics = {
                "step": step.number,
                "loss": loss,
                "tokens_per_second": round(step.loss_tokens / seconds),
                "data_wait": round(self._waited / seconds, 5),
                "digest": as_text(self._digest),
            }
            if not math.isfinite(loss):
                raise TokenreelError(
                    f"the loss is {loss} at step {step.number}. Lower --learning-rate."
                )
            validates = loader.finished or loader.step % options.validate_every == 0
            if validates:
                metrics |= self._validation.measure(self._model)
            self._folder.record(metrics)
            if validates or (step.number - first_step) % options.log_every == 0:
                log.info(_described(metrics))
            if loader.step % options.checkpoint_every == 0:
                self._save()
                saved_at = loader.step
            started = time.perf_counter()
            self._waited = 0.0
        if loader.step != saved_at:
            self._save()
        log.info("finished after %d steps, with the digest %s", loader.step, as_text(self._digest))

    def _learn(self, step: Step) -> float:
        """One update of the model. Gives the mean loss over all ranks' targets."""
        summed = torch.zeros((), device=self._device)
        digest = 0
        for batch in self._timed(iter(step)):
            summed += self._accumulate(batch, step.loss_scale)
            digest += batch.digest
        self._update(step.number)
        high, low = self._total(torch.tensor(divmod(digest, 2**32))).tolist()
        self._digest = (self._digest + high * 2**32 + low) % MODULUS
        return float(self._total(summed)) / max(step.loss_tokens, 1)

    def _accumulate(self, batch: Batch, loss_scale: float) -> Tensor:
        """Add the gradient of the summed loss. A sum, unlike a mean, is finite on filler."""
        quiet = isinstance(self._wrapped, DistributedDataParallel) and not batch.ends_step
        with self._wrapped.no_sync() if quiet else contextlib.nullcontext():  # type: ignore[operator]
            losses, _ = token_losses(self._wrapped, batch)
            loss = losses.sum()
            (loss * loss_scale).backward()
        return loss.detach()

    def _update(self, step: int) -> None:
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
            self._loader.step,
            {
                "shape": self._shape._asdict(),
                "schedule": self._schedule,
                "model": self._model.state_dict(),
                "optimizer": self._optimizer.state_dict(),
                "loader": self._loader.state_dict(),
                "digest": as_text(self._digest),
                "world_size": dist.get_world_size() if dist.is_initialized() else 1,
            },
        )

    def _resume(self, saved: dict[str, Any]) -> None:
        self._take_weights(saved, "resume")
        if saved["schedule"] != self._schedule:
            log.warning(
                "the learning rate's schedule was %s and is now %s",
                saved["schedule"],
                self._schedule,
            )
        self._optimizer.load_state_dict(saved["optimizer"])
        self._digest = int(saved["digest"], 16)
        log.info("resumed at step %d", self._loader.step)

    def _take_weights(self, saved: dict[str, Any], purpose: str) -> None:
        if saved["shape"] != self._shape._asdict():
            raise MismatchError(
                f"cannot {purpose}: the model was {saved['shape']} in the checkpoint and is "
                f"{self._shape._asdict()} now. Use the saved shape and tokenizer, or start afresh."
            )
        self._model.load_state_dict(saved["model"])

    def _timed(self, items: Iterator[T]) -> Iterator[T]:
        asked = time.perf_counter()
        for item in items:
            self._waited += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()

    def _total(self, tensor: Tensor) -> Tensor:
        if dist.is_initialized():
            tensor = tensor.to(self._device, copy=True)
            dist.all_reduce(tensor)
        return tensor


def _distributed(model: Model, device: torch.device) -> nn.Module:
    if not dist.is_initialized():
        return model
    wrapped = DistributedDataParallel(model)
    # DDP regroups its buckets after its first backward pass, which changes the order of its sums.
    # Spending that pass here makes the first step after a resume like any other.
    wrapped(torch.zeros(1, 2, dtype=torch.long, device=device)).sum().backward()
    model.zero_grad()
    return wrapped


@contextlib.contextmanager
def _process_group(name: str | None) -> Iterator[torch.device]:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if not device_for(name).target:  # also refuses a device that this machine lacks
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
    gc.collect()  # the model has the group too, whose threads can abort the exit unless they end
    dist.destroy_process_group()


def _described(metrics: dict[str, Any]) -> str:
    text = (
        f"step {metrics['step']}  loss {metrics['loss']:.4f}  "
        f"{metrics['tokens_per_second']:,} tokens/s  {metrics['data_wait']:.1%} waiting for data"
    )
    for key, by_source, title in (
        ("validation_loss", "validation_by_source", "validation loss"),
        ("bits_per_byte", "bits_per_byte_by_source", "bits per byte"),
    ):
        if key in metrics:
            parts = ", ".join(f"{name} {value:.4f}" for name, value in metrics[by_source].items())
            text += f"  {title} {metrics[key]:.4f} ({parts})"
    return text
