"""Every line that needs a GPU. The rest of the GPU path is for any device, and runs on the CPU too."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hogwild.errors import InputError


def require_support() -> None:
    """Checks the build, without starting CUDA in the launcher."""
    if not torch.backends.cuda.is_built():
        raise InputError(
            f"torch {torch.__version__} has no CUDA support. Install a CUDA build, or drop gpus."
        )


def select(uuid: str | None) -> torch.device:
    """Makes a GPU this process's current one. It is found by UUID, as NVML and CUDA may number them apart."""
    if uuid is None:
        return torch.device("cpu")
    torch.cuda.init()  # Says what is wrong with the driver, where device_count() would just say 0.
    count = torch.cuda.device_count()
    for index in range(count):
        if count == 1 or str(torch.cuda.get_device_properties(index).uuid) in uuid:
            torch.cuda.set_device(index)
            return torch.device("cuda", index)
    raise InputError(f"CUDA does not see the GPU {uuid}. Check CUDA_VISIBLE_DEVICES.")


def generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def step_generator(model: torch.nn.Module, device: torch.device) -> torch.Generator:
    """The one to seed at each step. Seeding a GPU's makes cuDNN set up its recurrent dropout anew, slowly."""
    recurrent_dropout = any(isinstance(part, torch.nn.RNNBase) and part.dropout for part in model.modules())
    return torch.default_generator if recurrent_dropout else generator(device)


def host_storage(size_bytes: int, device: torch.device) -> torch.UntypedStorage:
    """Host memory that the device can write to at full speed."""
    return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda").untyped_storage()


@contextmanager
def page_locked(block: torch.Tensor, device: torch.device) -> Iterator[None]:
    """Lets the device read a block of the arena directly."""
    if device.type != "cuda":
        yield
        return
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(int(runtime.cudaHostRegister(block.data_ptr(), block.nbytes, 0)))
    try:
        yield
    finally:
        runtime.cudaHostUnregister(block.data_ptr())


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
