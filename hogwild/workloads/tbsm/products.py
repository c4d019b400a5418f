"""Products of many short vectors, which are most of a step's time on a CPU.

Torch's kernels are slow along an axis of 16, and autograd makes two event-sized gradients for each pair of
vectors. So the pairs have kernels of their own, and all that follows lies feature x time x batch.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.shared.jit import compiled

# Sums may be reordered, so that they vectorise. NaN and infinity still pass through.
_kernel = compiled(fastmath={"reassoc", "contract"}, error_model="numpy")


@_kernel
def _dots(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    for time in range(out.shape[0]):
        lefts, rights = left[min(time, len(left) - 1)], right[min(time, len(right) - 1)]
        for sample in range(out.shape[1]):
            i, j, total = min(sample, len(lefts) - 1), min(sample, len(rights) - 1), np.float32(0)
            for at in range(left.shape[2]):
                total += lefts[i, at] * rights[j, at]
            out[time, sample] = total


@_kernel
def _add_scaled(scales: np.ndarray, vectors: np.ndarray, out: np.ndarray) -> None:
    for time in range(scales.shape[0]):
        source, target = vectors[min(time, len(vectors) - 1)], out[min(time, len(out) - 1)]
        for sample in range(scales.shape[1]):
            i, j, scale = min(sample, len(source) - 1), min(sample, len(target) - 1), scales[time, sample]
            for at in range(out.shape[2]):
                target[j, at] += scale * source[i, at]


class _PairwiseDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pairs: Sequence[tuple[int, int]], *vectors: Tensor) -> Tensor:
        ctx.pairs = pairs
        ctx.save_for_backward(*vectors)
        arrays = [vector.detach().numpy() for vector in vectors]
        time, batch, _ = np.broadcast_shapes(*(array.shape for array in arrays))
        dots = torch.empty(len(pairs), time, batch, dtype=torch.float32)
        for (i, j), out in zip(pairs, dots.numpy(), strict=True):
            _dots(arrays[i], arrays[j], out)
        return dots

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        arrays = [vector.detach().numpy() for vector in ctx.saved_tensors]
        sums = [np.zeros_like(array) for array in arrays]
        for (i, j), scales in zip(ctx.pairs, grads[0].contiguous().numpy(), strict=True):
            _add_scaled(scales, arrays[j], sums[i])
            _add_scaled(scales, arrays[i], sums[j])
        return None, *map(torch.from_numpy, sums)


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        return matrix.T.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0].T.contiguous()


def pairwise_dots(vectors: Sequence[Tensor], pairs: Sequence[tuple[int, int]]) -> Tensor:
    """Pair x time x batch, from vectors as time x batch x feature. Time or batch may have size 1."""
    if not torch.compiler.is_compiling() and all(v.is_cpu and v.dtype == torch.float32 for v in vectors):
        return _PairwiseDots.apply(pairs, *(vector.contiguous() for vector in vectors))
    return torch.stack(torch.broadcast_tensors(*((vectors[i] * vectors[j]).sum(-1) for i, j in pairs)))


def transpose(matrix: Tensor) -> Tensor:
    """A copy, and so is its gradient: a view would pass its order on to every product made from it."""
    return _Transpose.apply(matrix)


def linear(vectors: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer over the first axis."""
    flat = vectors.flatten(1)
    mapped = weight @ flat if bias is None else torch.addmm(bias[:, None], weight, flat)
    return mapped.unflatten(1, vectors.shape[1:])
