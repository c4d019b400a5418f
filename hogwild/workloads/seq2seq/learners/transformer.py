"""FIND's Transformer: post-norm, sinusoidal positions, and dropout on embeddings and residuals only.

torch's own layers keep no keys and values between calls, so they would decode each prefix all over again.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hogwild import InputError
from hogwild.workloads.seq2seq.learners.base import Learner, Tensors, embedding
from hogwild.workloads.seq2seq.vocabulary import PAD

FIRST_POSITION = 2  # As in fairseq, on which FIND is built.


def _linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Attention(nn.Module):
    """Attends, adds the result to its input, and normalises."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        # Each of the three starts as its part of one Xavier matrix of [3 * width, width] would.
        self.query = _linear(width, width, gain=math.sqrt(1 / 2))
        self.key_value = _linear(width, 2 * width, gain=math.sqrt(3 / 4))
        self.out = _linear(width, width)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, keys_values: Tensor, visible: Tensor) -> Tensor:
        queries = self.query(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        keys, values = keys_values.unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, visible)
        return self.norm(x + self.dropout(self.out(attended.transpose(1, 2).flatten(2))))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.up, self.down = _linear(width, hidden), _linear(hidden, width)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.dropout(self.down(self.up(x).relu())))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.own = Attention(width, heads, dropout)
        self.feed = FeedForward(width, hidden, dropout)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        return self.feed(self.own(x, self.own.key_value(x), visible))


class DecoderLayer(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.own = Attention(width, heads, dropout)
        self.across = Attention(width, heads, dropout)
        self.feed = FeedForward(width, hidden, dropout)

    def forward(
        self, x: Tensor, past: Tensor, earlier: Tensor, source: Tensor, visible: Tensor
    ) -> tuple[Tensor, Tensor]:
        past = torch.cat([past, self.own.key_value(x)], 1)
        return self.feed(self.across(self.own(x, past, earlier), source, visible)), past


class Transformer(Learner):
    def __init__(
        self,
        source_size: int,
        target_size: int,
        *,
        embed: int = 16,
        hidden: int = 512,
        layers: int = 1,
        heads: int = 8,
        dropout: float = 0.5,
    ) -> None:
        super().__init__(source_size, target_size)
        if embed % heads or embed % 2:
            raise InputError(f"task.embed = {embed} must be even, and a multiple of task.heads = {heads}.")
        self.width = embed
        self.source_embed = embedding(source_size, embed, std=embed**-0.5)
        self.target_embed = embedding(target_size, embed, std=embed**-0.5)
        self.encoder = nn.ModuleList(EncoderLayer(embed, hidden, heads, dropout) for _ in range(layers))
        self.decoder = nn.ModuleList(DecoderLayer(embed, hidden, heads, dropout) for _ in range(layers))
        self.words = nn.Linear(embed, self.outputs, bias=False)
        nn.init.normal_(self.words.weight, std=embed**-0.5)
        self.dropout = nn.Dropout(dropout)

    def encode(self, source: Tensor, lengths: list[int]) -> tuple[Tensors, Tensors]:
        visible = (source != PAD)[:, None, None]
        x = self._placed(self.source_embed(source), 0)
        for layer in self.encoder:
            x = layer(x, visible)
        sources = [layer.across.key_value(x) for layer in self.decoder]  # type: ignore[union-attr, operator]
        return (visible, *sources), (x.new_zeros(len(source), 0, 2 * self.width),) * len(self.decoder)

    def decode(self, inputs: Tensor, memory: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
        visible, *sources = memory
        start, count = state[0].shape[1], inputs.shape[1]
        earlier = torch.ones(count, start + count, dtype=torch.bool, device=inputs.device).tril(start)
        x, pasts = self._placed(self.target_embed(inputs), start), []
        for layer, past, source in zip(self.decoder, state, sources, strict=True):
            x, past = layer(x, past, earlier, source, visible)
            pasts.append(past)
        return self.words(x), tuple(pasts)

    def _placed(self, embedded: Tensor, start: int) -> Tensor:
        first, device = FIRST_POSITION + start, embedded.device
        rates = torch.logspace(0, -4, self.width // 2, device=device)
        angles = torch.arange(first, first + embedded.shape[1], device=device)[:, None] * rates
        return self.dropout(embedded * math.sqrt(self.width) + torch.cat([angles.sin(), angles.cos()], 1))
