"""A batch, as the training loop gets it."""

import functools
import sys
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints, starts_of
from tokenreel.errors import UsageError
from tokenreel.order.timeline import Cursor
from tokenreel.stream.inspect.digest import digest_rows
from tokenreel.stream.read.widen import boundaries

B = TypeVar("B", bound="Batch")


class Batch(dict[str, Any]):
    """One micro-batch: a dict of model inputs alone, so `model(**batch)` works.

    `input_ids` and `labels` (with `shift`, `targets`) are int64, of shape (rows, seq_len). Some
    settings add `attention_mask` or `position_ids`, of that shape too. The rest is in attributes.

    A rank that a short step leaves without rows gets one filler row: its source is None, its id is
    -1, and it has no loss tokens.
    """

    step: int
    cursor: Cursor  # where the step starts
    ends_step: bool  # this is the step's last micro-batch
    loss_tokens: int  # how many of its own targets count towards the loss
    sources: list[str | None]  # (rows,)
    row_ids: Ints  # (rows,)
    lengths: Ints  # (rows,) real tokens; with `shift`, that includes the last target
    # These three are for layout="documents".
    documents: Ints | None = None  # (rows,) each one's number in its source
    window_starts: Ints | None = None  # (rows,) where the window starts in that document
    crop_offsets: Ints | None = None  # (rows,) the tokens that `crop` took from its front
    _hashed: tuple[NDArray[Any], Ints, Ints, Ints]  # its real rows, as `digest_rows` takes them
    _segments: Ints | None = None  # (segments,) with `document_mask`: their lengths

    @functools.cached_property
    def loss_scale(self) -> float:
        """What to multiply its summed loss by. `steps()` and the adapters set it."""
        raise AttributeError("this batch has no loss_scale. Take batches from loader.steps().")

    @property
    def digest(self) -> int:
        """A hash of its step and tokens. Add those of many, modulo 2**64, for `Loader.digest`."""
        return digest_rows(self.step, *self._hashed)

    def flattened(self) -> Self:
        """The same batch as one row, with its documents' boundaries in every form that models take.

        It adds int32 `seq_idx` of shape (1, tokens), `cu_seq_lens_q` and `cu_seq_lens_k` of shape
        (documents + 1,), and `max_length_q` and `max_length_k`. Padding counts as a document.
        """
        segments = self._segments
        if segments is None:
            raise UsageError("flattened() needs a plain Loader with document_mask=True.")
        inputs = {key: v.reshape(1, -1) for key, v in self.items() if getattr(v, "ndim", 0) == 2}
        edges = starts_of(segments).astype(np.int32)
        numbers = np.repeat(np.arange(len(segments), dtype=np.int32), segments)[None]
        like = functools.partial(_like, self["input_ids"])
        inputs |= boundaries(like(edges), like(edges.copy()), int(segments.max()))
        return with_attributes(type(self)(inputs, seq_idx=like(numbers)), self)


def with_attributes(new: B, old: Batch) -> B:
    """A new batch, given the attributes of another."""
    new.__dict__ = dict(old.__dict__)
    return new


def moved(batch: Batch, device: Any) -> Batch:
    """The same batch, attributes and all, with its tensors on a torch device."""
    # Elsewhere, as on Apple's MPS, a copy that is not waited for may deliver garbage.
    to_cuda = sys.modules["torch"].device(device).type == "cuda"
    for key, value in batch.items():
        if hasattr(value, "to"):
            batch[key] = value.to(device, non_blocking=to_cuda)
    return batch


@functools.cache
def register_with_jax() -> None:
    """Let `jit` take a batch. Its attributes stay outside, or every step would be compiled anew."""
    sys.modules["jax"].tree_util.register_pytree_node(
        Batch,
        lambda batch: (list(batch.values()), tuple(batch)),
        lambda keys, values: Batch(zip(keys, values, strict=True)),
    )


def _like(other: Any, array: NDArray[Any]) -> Any:
    """An array, as a tensor beside `other` if that is one."""
    torch = sys.modules.get("torch")
    if torch and isinstance(other, torch.Tensor):
        return torch.from_numpy(array).to(other.device, non_blocking=other.is_cuda)
    return array
