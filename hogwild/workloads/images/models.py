"""The two classifiers. Each takes images as they are stored, N x C x H x W, and returns logits."""

import math

import torch
from torch import nn

Shape = tuple[int, int, int]


class Standardise(nn.Module):
    """Its statistics are buffers, so that exported weights need no preprocessing beside them."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, examples: torch.Tensor) -> None:
        super().__init__()
        std, mean = torch.std_mean(examples.float(), dim=(0, 2, 3), correction=0)
        self.register_buffer("mean", mean.view(-1, 1, 1))
        self.register_buffer("std", torch.where(std > 0, std, 1.0).view(-1, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (images - self.mean) / self.std


def mlp(shape: Shape, classes: int, width: int, dropout: float) -> list[nn.Module]:
    return [
        nn.Flatten(),
        nn.Linear(math.prod(shape), 32 * width),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(32 * width, 16 * width),
        nn.ReLU(),
        nn.Linear(16 * width, classes),
    ]


def cnn(shape: Shape, classes: int, width: int, dropout: float) -> list[nn.Module]:
    """At least two blocks, and as many as bring the image down to 8 x 8."""
    channels, rows, columns = shape
    layers: list[nn.Module] = []
    blocks = max(2, math.ceil(math.log2(max(rows, columns) / 8)))
    for block in range(blocks):
        filters = width * 2 ** min(block, 3)
        layers += [
            nn.Conv2d(channels, filters, 3, padding=1, bias=False),
            nn.MaxPool2d(2, ceil_mode=True),  # Pooling first leaves the next two a quarter of the work.
            nn.BatchNorm2d(filters) if max(rows, columns) > 2 else nn.Identity(),  # It needs two values.
            nn.ReLU(),
        ]
        channels, rows, columns = filters, math.ceil(rows / 2), math.ceil(columns / 2)
    return [
        *layers,
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(channels * rows * columns, 8 * width),
        nn.ReLU(),
        nn.Linear(8 * width, classes),
    ]
