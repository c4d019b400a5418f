"""One process's model and its tie to the shared weights: direct, or as a replica on any device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from hogwild.errors import InputError
from hogwild.shared import arena, cuda
from hogwild.shared.handover import Handover
from hogwild.shared.tables import host_tables
from hogwild.shared.weights import Weights, bind


class Direct(ExitStack):
    """The model computes on the shared parameters themselves. Its buffers are private.

    Other ranks write the weights during this one's forward and backward pass, so a gradient may mix
    versions of them. That is Hogwild's bargain, and its size is reported as staleness.
    """

    def __init__(self, model: nn.Module, weights: Weights, device: torch.device) -> None:
        super().__init__()
        self.model, self.weights, self.device = model, weights, device
        self._own = dict(model.named_parameters())
        self.trained: dict[str, Tensor] = {name: p for name, p in self._own.items() if p.requires_grad}
        """The shared parameters, which hold this rank's gradients after `hand_over`."""
        # Buffers are looked up at each use, since `self.count = self.count + 1` makes a new tensor.
        self._buffer_homes = [
            (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name in weights.buffers
        ]
        self._handover = Handover([], list(weights.buffers.values()))
        self._fetched: dict[int, Tensor] = {}

    def __enter__(self) -> Self:
        bind(self.model, self.weights.tensors)
        self.callback(self._release)
        self._place()
        self._addresses = {name: p.data_ptr() for name, p in self._own.items()}
        for name, buffer in self.model.named_buffers():
            buffer.data = self.weights.buffers[name].to(self.device, copy=True)
        return self

    def _place(self) -> None:
        self.lookups = self.enter_context(host_tables(self.model, self.weights, self.device, bags=False))

    def _release(self) -> None:
        for name, parameter in self._own.items():
            parameter.grad = None
            parameter.data = self.weights.parameters[name]
        for (module, key), shared in zip(self._buffer_homes, self.weights.buffers.values(), strict=True):
            module._buffers[key] = shared.detach()

    def pull(self) -> None:
        """Makes the model's parameters the shared ones as they are now."""

    def pull_all(self) -> None:
        """Also what a step does not pull: frozen parameters and buffers."""
        self.restore_buffers()

    def hand_over(self) -> None:
        """Brings the gradients to the shared parameters."""

    def fetch_buffers(self) -> None:
        if self._buffer_homes:
            self._fetched = self._handover.fetch_buffers(self._own_buffers())

    def push_buffers(self) -> None:
        self._handover.store_buffers(self._fetched)

    def restore_buffers(self) -> None:
        """Takes back the shared buffers, after a batch that may have spoiled the private ones."""
        with torch.no_grad():
            for index, buffer in self._own_buffers().items():
                buffer.copy_(self._handover.buffers[index])

    def _own_buffers(self) -> dict[int, Tensor]:
        own = {}
        for index, (module, key) in enumerate(self._buffer_homes):
            buffer, shared = module._buffers[key], self._handover.buffers[index]
            if buffer is not None and buffer.shape == shared.shape:
                own[index] = buffer
            elif key not in module._non_persistent_buffers_set:
                raise InputError(
                    f"The buffer {list(self.weights.buffers)[index]} is no longer of shape "
                    f"{tuple(shared.shape)}. Keep its shape, or register it with persistent=False."
                )
        return own

    def on_shared_weights(self, change: Callable[[nn.Module], None]) -> None:
        """Runs a function that may write the model's shared parameters and buffers."""
        with torch.no_grad():
            change(self.model)
        self.require_unmoved(self._addresses)
        self.fetch_buffers()
        self.push_buffers()

    def require_unmoved(self, addresses: Mapping[str, int]) -> None:
        for name, address in addresses.items():
            if self._own[name].data_ptr() != address:
                raise InputError(
                    f"The parameter {name} was moved out of shared memory, so the ranks would no longer "
                    "train one model. Write it in place, with .copy_(), and convert the model in "
                    "build_model()."
                )

    def check(self) -> None:
        """Looks for changes to the model that training would silently lose. Too slow for every step."""
        self.require_unmoved(self._addresses)
        for name, parameter in self.model.named_parameters():
            if self._own.get(name) is not parameter or (parameter.requires_grad and name not in self.trained):
                raise InputError(
                    f"The parameter {name} was added, replaced or unfrozen during training. Leave it "
                    "trainable in build_model(), and freeze it in step() for as long as you need."
                )
        for name, _ in self.model.named_buffers(remove_duplicate=False):
            path, _, key = name.rpartition(".")
            transient = key in self.model.get_submodule(path)._non_persistent_buffers_set
            if not transient and name not in self.weights.keys and name not in self.weights.buffers:
                raise InputError(f"The buffer {name} appeared during training. Create it in build_model().")


class Replica(Direct):
    """The model computes on a private copy of all but its sparse tables, pulled before each step."""

    def _place(self) -> None:
        weights, device = self.weights, self.device
        self._copied = weights.dense | weights.frozen
        for name, shared in self._copied.items():
            self._own[name].data = shared.to(device, weights.narrow.get(name, shared.dtype), copy=True)
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):
                # cuDNN moves these weights into a block of its own, which is why `pull` copies into
                # each parameter and the parameters are not views of the staging block.
                module.flatten_parameters()
            elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                self._renormalise_shared_rows(module)
        self.lookups = self.enter_context(host_tables(self.model, weights, device, bags=True))

        self._staging = arena.Mirror(weights.dense, lambda size: torch.UntypedStorage(size, device=device))
        for _, block in self._staging.pairs:
            self.enter_context(cuda.page_locked(block, device))
        self._staged = list(self._staging.tensors.values())
        self._pulled: list[Tensor] = [self._own[name] for name in weights.dense]
        twins = {name: shared.detach().requires_grad_() for name, shared in weights.dense.items()}
        self.trained = self.trained | twins
        self._handover = Handover(list(twins.values()), self._handover.buffers)
        self._frozen_may_change = False
        self._versions: dict[str, int] = {}

    def _renormalise_shared_rows(self, module: nn.Embedding | nn.EmbeddingBag) -> None:
        """`max_norm` writes the weights in the forward pass, and the next pull would undo that."""
        name = next(name for name, parameter in self._own.items() if parameter is module.weight)
        if name in self._copied:
            hook = partial(_renormalise, self._copied[name])
            self.callback(module.register_forward_pre_hook(hook, with_kwargs=True).remove)

    def pull(self) -> None:
        self._staging.refresh()
        with torch.no_grad():
            if self._pulled:
                torch._foreach_copy_(self._pulled, self._staged)
            if self._frozen_may_change:
                self._pull_frozen()
        self._versions = {name: self._own[name]._version for name in self._copied}

    def pull_all(self) -> None:
        self._pull_frozen()
        self.pull()
        super().pull_all()

    def _pull_frozen(self) -> None:
        for name, shared in self.weights.frozen.items():
            self._own[name].data.copy_(shared)

    def hand_over(self) -> None:
        self._handover.move_gradients(self._pulled)

    def change_as_gradient(self) -> None:
        """Gives each parameter the gradient that plain SGD at rate 1 turns into its change since the pull."""
        with torch.no_grad():
            changes = torch._foreach_sub(self._staged, self._pulled)
        for parameter, change in zip(self._pulled, changes, strict=True):
            parameter.grad = change
        self._versions.clear()

    def on_shared_weights(self, change: Callable[[nn.Module], None]) -> None:
        self._frozen_may_change = True
        with self._pointing_at_shared(), torch.no_grad():
            change(self.model)
            self.require_unmoved({name: t.data_ptr() for name, t in self.weights.parameters.items()})
            self.fetch_buffers()
            self.push_buffers()
        self.restore_buffers()
        self._versions.clear()

    @contextmanager
    def _pointing_at_shared(self) -> Iterator[None]:
        private = {name: self._own[name].data for name in self._copied}
        buffers = self._own_buffers()
        for name, shared in self._copied.items():
            self._own[name].data = shared
        self._set_buffers({index: self._handover.buffers[index].detach() for index in buffers})
        try:
            yield
        finally:
            for name, data in private.items():
                self._own[name].data = data
            self._set_buffers(buffers)

    def _set_buffers(self, buffers: Mapping[int, Tensor]) -> None:
        for index, buffer in buffers.items():
            module, key = self._buffer_homes[index]
            module._buffers[key] = buffer

    def check(self) -> None:
        renormalised = {
            id(m.weight) for m in self.model.modules() if getattr(m, "max_norm", None) is not None
        }
        for name, version in self._versions.items():
            if self._own[name]._version != version and id(self._own[name]) not in renormalised:
                raise InputError(
                    f"step() wrote to the parameter {name}, and a replica loses such writes. "
                    "Change weights in after_update()."
                )
        # A recurrent layer may move its weights whenever it likes, and `pull` follows them.
        self._addresses = {name: shared.data_ptr() for name, shared in self.weights.tables.items()}
        super().check()


def _renormalise(shared: Tensor, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    ids = args[0] if args else kwargs["input"]
    torch.embedding_renorm_(shared, ids.cpu().contiguous(), module.max_norm, module.norm_type)
