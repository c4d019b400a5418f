"""One process's use of the kernels: finding the gradients, measuring them, and applying them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hogwild.errors import InputError
from hogwild.optim import kernels, rules
from hogwild.optim.staleness import UNCHANGED, Spread
from hogwild.optim.state import Group, allocate_state
from hogwild.shared import arena
from hogwild.shared.tables import RowGradients


class _Entry:
    """One parameter, with its row for the kernels and room to merge its sparse gradients."""

    def __init__(self, name: str, parameter: Tensor, row: np.ndarray, scratch: np.ndarray) -> None:
        self.name, self.parameter, self.row, self.scratch = name, parameter, row, scratch
        self.stride = parameter.stride()
        self.has_rows = parameter.ndim > 0 and parameter.is_contiguous()
        self.width = math.prod(parameter.shape[1:])
        self.ids = np.empty(0, np.int64)
        self.sums = np.empty((0, self.width), scratch.dtype)
        self.touched = 0

    def merge(self, pieces: list[tuple[Tensor, Tensor]]) -> float:
        if len(pieces) == 1:
            ids, grads = pieces[0]
        else:
            ids = torch.cat([ids.reshape(-1) for ids, _ in pieces])
            grads = torch.cat([grads.reshape(-1, self.width) for _, grads in pieces])
        if ids.dtype != torch.int64 or grads.dtype != self.parameter.dtype:
            ids, grads = ids.long(), grads.to(self.parameter.dtype)
        ids, grads, count = ids.contiguous(), grads.contiguous(), ids.numel()
        assert grads.numel() == count * self.width
        if count > len(self.ids):
            self.ids = np.empty(count, np.int64)
            self.sums = np.empty((count, self.width), self.scratch.dtype)
        self.touched, squares = kernels.merge_rows(
            ids.data_ptr(), grads.data_ptr(), count, self.parameter.shape[0], self.ids, self.sums
        )
        if self.touched < 0:
            raise InputError(f"The gradient of {self.name} has an id outside its {len(self.parameter)} rows.")
        return squares

    def merged(self) -> tuple[Tensor, Tensor]:
        sums = torch.from_numpy(self.sums[: self.touched]).view(self.touched, *self.parameter.shape[1:])
        return torch.from_numpy(self.ids[: self.touched]), sums


class _Bank:
    """The parameters of one type, which one kernel call updates."""

    def __init__(self, dtype: torch.dtype, count: int) -> None:
        self.scratch = torch.zeros(kernels.SCRATCH_SIZE, dtype=dtype).numpy()
        self.rows = np.zeros((count, kernels.PARAMETER_COLUMNS), np.int64)
        self.addresses = np.zeros(count, np.int64)
        self.entries: list[_Entry] = []
        self.any_dense = False


class Updater:
    """Call `measure`, and then `apply` if the norm is finite."""

    def __init__(self, groups: Sequence[Group], parameters: Mapping[str, Tensor]) -> None:
        self._groups = groups
        self.refresh_arguments()
        dtypes = [parameters[name].dtype for group in groups for name in group.state]
        banks = {dtype: _Bank(dtype, dtypes.count(dtype)) for dtype in set(dtypes)}
        for index, group in enumerate(groups):
            for name, state in group.state.items():
                bank = banks[parameters[name].dtype]
                row = bank.rows[len(bank.entries)]
                row[:] = _describe(name, parameters[name], group, state, index)
                bank.entries.append(_Entry(name, parameters[name], row, bank.scratch))
        self._banks = list(banks.values())
        self._entries = [entry for bank in self._banks for entry in bank.entries]
        self._sparse: list[_Entry] = []
        self._copies: list[Tensor] = []
        self._stock = [
            (_stock_optimizer(group, [parameters[name] for name in group.state]), group)
            for group in groups
            if group.stock
        ]

    def refresh_arguments(self) -> None:
        self._numbers = np.array([rules.numbers(group.rule, group.arguments) for group in self._groups])

    def measure(self, lookups: RowGradients) -> float:
        """The norm of the parameters' gradients together with those of the tables' looked-up rows."""
        squares = 0.0
        self._sparse, self._copies = [], []
        for bank in self._banks:
            addresses = []
            for entry in bank.entries:
                grad = entry.parameter.grad
                if entry.name in lookups or (grad is not None and grad.is_sparse):
                    grad, pieces = _gather(entry, grad, lookups.get(entry.name, []))
                    if pieces:
                        squares += entry.merge(pieces)
                        self._sparse.append(entry)
                if grad is None:
                    addresses.append(0)
                    continue
                if grad.stride() != entry.stride or grad.dtype != entry.parameter.dtype:
                    # The kernels walk both as raw memory.
                    grad = torch.empty_like(entry.parameter).copy_(grad.detach())
                    self._copies.append(grad)
                addresses.append(grad.data_ptr())
            bank.any_dense = any(addresses)
            if bank.any_dense:
                bank.addresses[:] = addresses
                squares += kernels.square_sum(bank.addresses, bank.rows, bank.scratch)
        return math.sqrt(squares)

    def apply(self, lr_scale: float, grad_scale: float, spread: Spread = UNCHANGED) -> bool:
        """Returns whether `spread` changed anything. It never applies to rows, which rarely collide."""
        numbers, changed = self._numbers, False
        for bank in self._banks:
            if bank.any_dense:
                changed |= kernels.update_dense(
                    bank.addresses, bank.rows, numbers, lr_scale, grad_scale, *spread, bank.scratch
                )
        for entry in self._sparse:
            if self._stock and self._groups[entry.row[kernels.GROUP]].stock:
                ids, sums = entry.merged()
                shape = entry.parameter.shape
                entry.parameter.grad = torch.sparse_coo_tensor(ids[None], sums, shape, check_invariants=False)
            else:
                ids_touched = entry.ids[: entry.touched]
                kernels.update_rows(
                    ids_touched, entry.sums, entry.row, numbers, lr_scale, grad_scale, entry.scratch
                )
        for optimizer, group in self._stock:
            (torch_group,) = optimizer.param_groups
            torch_group["lr"] = group.arguments["lr"] * lr_scale
            for parameter in torch_group["params"]:
                if parameter.grad is not None and grad_scale != 1:
                    parameter.grad = parameter.grad * grad_scale
            optimizer.step()
        return changed

    def clear(self) -> None:
        for entry in self._entries:
            entry.parameter.grad = None

    def touched_rows(self) -> dict[str, Tensor]:
        return {entry.name: entry.merged()[0].clone() for entry in self._sparse}

    def culprit(self) -> str:
        """Which gradient made the last norm not finite."""
        grads = {e.name: e.parameter.grad for e in self._entries if e.parameter.grad is not None}
        grads |= {entry.name: entry.merged()[1] for entry in self._sparse}
        name = arena.first_not_finite(grads)
        return f"the gradient of {name} holds NaN or infinity" if name else "the gradient's norm overflows"


def _gather(
    entry: _Entry, grad: Tensor | None, pieces: list[tuple[Tensor, Tensor]]
) -> tuple[Tensor | None, list[tuple[Tensor, Tensor]]]:
    """Makes a parameter's whole gradient either one dense tensor, or pieces for the row kernel."""
    if grad is not None and grad.is_sparse:
        if grad.sparse_dim() == 1 and entry.has_rows:
            return None, [*pieces, (grad._indices()[0], grad._values())]
        grad = entry.parameter.grad = grad.to_dense()
    if grad is None:
        return None, pieces
    for ids, rows in pieces:  # The table was also used whole, in a penalty say.
        grad.index_add_(0, ids.reshape(-1), rows.reshape(-1, entry.width).to(grad.dtype))
    return grad, []


def _describe(
    name: str, parameter: Tensor, group: Group, state: Mapping[str, Tensor], index: int
) -> list[int]:
    if group.stock:
        return [parameter.data_ptr(), 0, 0, 0, 0, parameter.numel(), index]
    addresses = []
    for key in rules.state_names(group.rule, group.arguments):
        if key is not None and key not in state:
            raise InputError(f"The optimiser was built without {key}. Switch that option on from the start.")
        if key is not None and not _same_layout(state[key], parameter):
            raise InputError(
                f"The parameter {name} changed its type, device or memory order after its optimiser was "
                "built. Convert the model first."
            )
        addresses.append(0 if key is None else state[key].data_ptr())
    if not (parameter.is_cpu and arena.is_dense(parameter)):
        raise InputError(
            f"The parameter {name} is on a GPU or has gaps in its memory. Use a copy on the CPU."
        )
    return [parameter.data_ptr(), *addresses, state["step"].data_ptr(), parameter.numel(), index]


def _same_layout(state: Tensor, parameter: Tensor) -> bool:
    strides = zip(parameter.shape, state.stride(), parameter.stride(), strict=False)
    same_order = all(size <= 1 or ours == theirs for size, ours, theirs in strides)
    return same_order and (state.dtype, state.shape) == (parameter.dtype, parameter.shape)


def _stock_optimizer(group: Group, parameters: list[Tensor]) -> Any:
    return getattr(torch.optim, group.rule)(parameters, **group.arguments)


def load_kernels() -> None:
    """Compiles the float32 kernels, or loads them from numba's cache, by using each once."""
    parameters = {"dense": torch.zeros(1, 1), "table": torch.zeros(1, 1)}
    parameters["dense"].grad = torch.zeros(1, 1)
    group = Group("sgd", rules.complete("sgd", {"lr": 0.0}))
    allocate_state(group, parameters)
    updater = Updater([group], parameters)
    updater.measure({"table": [(torch.zeros(1, dtype=torch.int64), torch.zeros(1, 1))]})
    updater.apply(1.0, 1.0)
