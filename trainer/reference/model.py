"""A compact Llama-style decoder: RMSNorm, rotary positions, SwiGLU and tied embeddings."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tokenreel.arrays import ceil_div


class Shape(NamedTuple):
    """The size of a model."""

    vocab_size: int
    dim: int
    layers: int
    heads: int


class Model(nn.Module):
    """Maps ids of shape (rows, width) to logits of shape (rows, width, vocab_size)."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.dim // shape.heads
        self.embedding = nn.Embedding(shape.vocab_size, shape.dim)
        self.blocks = nn.ModuleList(Block(shape.dim, shape.heads) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.dim, eps=1e-5)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """Logits. Where `position_ids` restart, attention does not reach back across.

        Padding needs no mask: it is on the right, where causal attention never looks.
        """
        mask = None
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        else:
            segment = (position_ids == 0).cumsum(1)
            mask = (segment[:, :, None] == segment[:, None, :]).tril()[:, None]
        pairs = torch.arange(0, self.head_dim, 2, device=input_ids.device)
        angles = position_ids[:, None, :, None] * 10_000 ** (-pairs / self.head_dim)
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden, angles.cos(), angles.sin(), mask)
        return functional.linear(self.norm(hidden), self.embedding.weight)


class Block(nn.Module):
    """Attention and then a feed-forward layer, each added to its input."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        inner = 32 * ceil_div(dim * 8, 3 * 32)
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(dim, eps=1e-5), nn.RMSNorm(dim, eps=1e-5)
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.up, self.down = (
            nn.Linear(dim, 2 * inner, bias=False),
            nn.Linear(inner, dim, bias=False),
        )

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(
            _rotate(query, cos, sin), _rotate(key, cos, sin), value, mask, is_causal=mask is None
        )
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        gate, signal = self.up(self.mlp_norm(hidden)).chunk(2, -1)
        return torch.add(hidden, self.down(functional.silu(gate) * signal))


def _rotate(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = vectors.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(vectors.dtype)


def token_losses(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Each position's loss (zero where there is no target), and which positions have one."""
    device = batch["input_ids"].device
    bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    with torch.autocast("cuda" if bf16 else "cpu", torch.bfloat16, enabled=bf16):
        logits = model(batch["input_ids"], batch.get("position_ids"))
    targets = targets_of(batch)
    losses = functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), reduction="none"
    )
    return losses.view_as(targets), targets != -100


def targets_of(batch: dict[str, Tensor]) -> Tensor:
    """The token that each position should predict, or -100."""
    if "targets" in batch:
        return batch["targets"]
    return functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
