"""Lookups in sparse tables that stay in the arena: only the rows asked for reach the device.

The rows become a leaf of the graph, so their gradient is read off after the backward pass without
autograd ever building a sparse tensor.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hogwild.shared.gather import gather_rows
from hogwild.shared.weights import Weights, sparse_modules

RowGradients = dict[str, list[tuple[Tensor, Tensor]]]
"""Per table, pairs of ids and their rows' gradients, on the host. Ids may repeat."""


@dataclass
class Lookups:
    """What a rank's tables were asked for since the last step."""

    device: torch.device
    made: list[tuple[str, Tensor, Tensor, int | None]] = field(default_factory=list)

    def take_gradients(self) -> RowGradients:
        found: RowGradients = {}
        for name, ids, rows, padding_idx in self.made:
            if (grad := rows.grad) is not None:
                grad = grad.cpu()
                if padding_idx is not None:
                    real = ids != padding_idx
                    ids, grad = ids[real], grad[real]
                found.setdefault(name, []).append((ids, grad))
        self.made.clear()
        return found


@dataclass
class _Route:
    name: str
    dtype: torch.dtype
    lookups: Lookups
    converts: bool

    def gather(self, module: nn.Embedding | nn.EmbeddingBag, ids: Tensor) -> Tensor:
        table = module.weight
        if module.max_norm is None:
            rows = gather_rows(table, ids)
        else:  # This renormalises the shared rows themselves, as plain torch does.
            rows = F.embedding(ids, table.detach(), None, module.max_norm, module.norm_type)
        if self.converts:
            rows = rows.to(self.lookups.device, self.dtype)
        if table.requires_grad and torch.is_grad_enabled():
            self.lookups.made.append((self.name, ids, rows.requires_grad_(), module.padding_idx))
        return rows


class _HostEmbedding(nn.Embedding):
    _route: _Route

    def forward(self, input: Tensor) -> Tensor:
        rows = self._route.gather(self, input.to("cpu", copy=True))
        return rows.clone() if rows.requires_grad else rows  # A leaf would refuse `x += positions`.


class _HostEmbeddingBag(nn.EmbeddingBag):
    _route: _Route

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        ids, positions = input.cpu().unique(return_inverse=True)
        padding = (ids == self.padding_idx).nonzero() if self.padding_idx is not None else ids[:0]
        return F.embedding_bag(
            positions.to(input.device, input.dtype),
            self._route.gather(self, ids),
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=int(padding[0]) if len(padding) else None,
        )


@contextmanager
def host_tables(model: nn.Module, weights: Weights, device: torch.device, *, bags: bool) -> Iterator[Lookups]:
    """Routes the model's sparse lookups through the host while the context lasts.

    Without `bags`, an EmbeddingBag keeps torch's own kernel, which is faster where it can run.
    """
    lookups = Lookups(device)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    modules = [m for m in sparse_modules(model).values() if bags or isinstance(m, nn.Embedding)]
    classes = [type(module) for module in modules]
    for module, own in zip(modules, classes, strict=True):
        name = names[id(module.weight)]
        host = _HostEmbedding if isinstance(module, nn.Embedding) else _HostEmbeddingBag
        # A subclass keeps its own forward, and reaches ours where it calls super().
        module.__class__ = host if issubclass(host, own) else type(own.__name__, (own, host), {})
        converts = name in weights.narrow or device.type != "cpu"
        vars(module)["_route"] = _Route(
            name, weights.narrow.get(name, module.weight.dtype), lookups, converts
        )
    try:
        yield lookups
    finally:
        for module, own in zip(modules, classes, strict=True):
            module.__class__ = own
            del vars(module)["_route"]
