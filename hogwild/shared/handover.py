"""Moving a replica's gradients and buffers to the shared model."""

from collections.abc import Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hogwild.errors import InputError
from hogwild.shared import arena, cuda


class Ferry:
    """Brings tensors to the host, in the type and memory order of their shared twins, in one transfer."""

    def __init__(self, twins: Sequence[Tensor]) -> None:
        self._twins = twins
        self._routes: dict[tuple[torch.device, tuple[int, ...]], tuple[list[Tensor], arena.Mirror]] = {}

    def carry(self, tensors: Mapping[int, Tensor]) -> list[Tensor]:
        """Takes tensors by their twin's position. What it returns is overwritten by the next call."""
        device = next(iter(tensors.values())).device
        route = (device, tuple(tensors))
        if route not in self._routes:
            if len(self._routes) == 4:  # Which parameters have a gradient may differ at every step.
                del self._routes[next(iter(self._routes))]
            twins = {str(index): self._twins[index] for index in tensors}
            staged = arena.lay_out(twins, lambda size: torch.UntypedStorage(size, device=device))
            landed = arena.Mirror(staged, lambda size: cuda.host_storage(size, device))
            self._routes[route] = list(staged.values()), landed
        staging, landed = self._routes[route]
        with torch.no_grad():
            torch._foreach_copy_(staging, list(tensors.values()))
        landed.refresh()
        cuda.wait(device)
        return list(landed.tensors.values())


class Handover:
    """The way from one replica to the shared parameters and buffers."""

    def __init__(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        self.parameters, self.buffers = parameters, buffers
        self._gradient_ferry, self._buffer_ferry = Ferry(parameters), Ferry(buffers)

    def move_gradients(self, replica: Sequence[Tensor]) -> None:
        """Replaces the shared side's gradients, which are private to this process, and clears the others."""
        far = {}
        for index, (own, shared) in enumerate(zip(replica, self.parameters, strict=True)):
            grad, own.grad = own.grad, None
            if grad is None or (grad.device == shared.device and grad.dtype == shared.dtype):
                shared.grad = grad
            elif grad.is_sparse or not shared.is_cpu:
                shared.grad = grad.to(shared.device, shared.dtype)
            else:
                far[index] = grad
        if far:
            for index, grad in zip(far, self._gradient_ferry.carry(far), strict=True):
                self.parameters[index].grad = grad

    def fetch_buffers(self, replica: Mapping[int, Tensor]) -> dict[int, Tensor]:
        if all(buffer.is_cpu for buffer in replica.values()):
            return dict(replica)
        return dict(zip(replica, self._buffer_ferry.carry(replica), strict=True))

    def store_buffers(self, fetched: Mapping[int, Tensor]) -> None:
        # Ranks overwrite each other here, so a reader may see elements of several. Each of those is a
        # valid statistic, which the sum of their changes would not be: that can make a variance negative.
        if fetched:
            with torch.no_grad():
                torch._foreach_copy_([self.buffers[index] for index in fetched], list(fetched.values()))


_handovers: WeakKeyDictionary[nn.Module, Handover] = WeakKeyDictionary()


def ensure_shared_grads(model: nn.Module, shared_model: nn.Module) -> None:
    """Moves the replica's gradients to the shared model, across devices, and copies its buffers.

    The replica is left with no gradients and the shared model's earlier ones are replaced, so the
    result is right whichever side the caller zeroes. Buffers that have stopped being finite are not
    copied; the replica gets the shared ones back.
    """
    if model is shared_model:
        return
    parameters, shared_parameters = _pair(model.named_parameters(), shared_model.named_parameters())
    buffers, shared_buffers = _pair(model.named_buffers(), shared_model.named_buffers())
    handover = _handovers.get(model)
    twins = list(map(id, shared_parameters + shared_buffers))
    if handover is None or list(map(id, [*handover.parameters, *handover.buffers])) != twins:
        handover = _handovers[model] = Handover(shared_parameters, shared_buffers)
    handover.move_gradients(parameters)

    fetched = handover.fetch_buffers(dict(enumerate(buffers)))
    if any(_spoiled(buffer, shared_buffers[index]) for index, buffer in fetched.items()):
        with torch.no_grad():
            for own, shared in zip(buffers, shared_buffers, strict=True):
                own.copy_(shared)
    else:
        handover.store_buffers(fetched)


def _spoiled(new: Tensor, old: Tensor) -> bool:
    return bool(arena.first_not_finite({"new": new})) and not arena.first_not_finite({"old": old})


def _pair(
    named: Iterable[tuple[str, Tensor]], shared_named: Iterable[tuple[str, Tensor]]
) -> tuple[list[Tensor], list[Tensor]]:
    own, shared = dict(named), dict(shared_named)
    if len(own) != len(shared):
        odd = sorted(own.keys() ^ shared.keys())[0]
        raise InputError(f"Only one of the replica and the shared model has {odd}. Build both the same way.")
    # A wrapper such as torch.compile's renames every tensor, and keeps their order.
    twins = [shared[name] for name in own] if own.keys() == shared.keys() else list(shared.values())
    for (name, tensor), twin in zip(own.items(), twins, strict=True):
        if tensor.shape != twin.shape:
            raise InputError(
                f"{name} has shape {tuple(tensor.shape)} in the replica and {tuple(twin.shape)} in the "
                "shared model. Build both the same way."
            )
    return list(own.values()), twins
