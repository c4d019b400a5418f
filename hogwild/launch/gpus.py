"""The machine's GPUs, asked of NVML: CUDA, once touched, would fail in every process forked afterwards."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pynvml

from hogwild.errors import InputError


@dataclass(frozen=True)
class Gpu:
    number: int
    """As in `--gpus`: its place in CUDA_VISIBLE_DEVICES if that is set, or else nvidia-smi's number."""
    uuid: str
    """The same in every process, whatever each of them sees."""
    name: str


@dataclass(frozen=True)
class GpuUse:
    """What a GPU is doing. A figure that the device or its driver does not give is None."""

    memory_bytes: int | None = None
    memory_used_bytes: int | None = None
    busy_percent: int | None = None
    pids: tuple[int, ...] = ()
    """Processes of any account that compute on it. One that only draws the desktop is not among them."""
    error: str | None = None


class NoDriver(InputError):
    """NVML does not start: there is no NVIDIA driver, or it is broken."""


@contextmanager
def nvml() -> Iterator[None]:
    """Keeps the library started. Blocks may nest, and only the outermost pays for the start."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoDriver(f"NVIDIA's driver does not answer ({error})") from None
    try:
        yield
    except pynvml.NVMLError as error:
        raise InputError(f"Cannot list the GPUs: {error}. See what nvidia-smi says.") from None
    finally:
        pynvml.nvmlShutdown()


def driver_version() -> str:
    with nvml():
        return str(pynvml.nvmlSystemGetDriverVersion())


def visible_gpus() -> list[Gpu]:
    """The GPUs that this process may use, in the order of their numbers."""
    with nvml():
        handles = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
            except pynvml.NVMLError_NoPermission:  # Kept from this process by its cgroup, as CUDA's are.
                continue
        installed = [_describe(number, handle) for number, handle in enumerate(handles)]
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        return installed if listed is None else _select(installed, listed)


def _describe(number: int, handle: Any) -> Gpu:
    return Gpu(number, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle))


def _select(installed: list[Gpu], listed: str) -> list[Gpu]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: up to the first entry that names no single device."""
    visible: list[Gpu] = []
    for entry in (entry.strip() for entry in listed.split(",")):
        if entry.isdecimal():
            _require_known_order(installed, listed)
            matches = installed[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            handle = _optional(pynvml.nvmlDeviceGetHandleByUUID, entry)
            matches = [] if handle is None else [_describe(0, handle)]
        else:
            matches = [gpu for gpu in installed if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if any(gpu.uuid == matches[0].uuid for gpu in visible):
            raise InputError(f"CUDA_VISIBLE_DEVICES={listed} names a GPU twice. List each once.")
        visible.append(Gpu(len(visible), matches[0].uuid, matches[0].name))
    return visible


def _require_known_order(installed: list[Gpu], listed: str) -> None:
    """NVML counts along the bus. CUDA puts the fastest first, which is the same only among equal GPUs."""
    if len({gpu.name for gpu in installed}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise InputError(
            f"CUDA_VISIBLE_DEVICES={listed} is ambiguous: this machine has GPUs of different models, which "
            "CUDA and nvidia-smi number differently. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs."
        )


def find_gpus(numbers: Sequence[int]) -> list[Gpu]:
    """The GPUs that `--gpus` names."""
    if not numbers:
        return []
    try:
        visible = visible_gpus()
    except NoDriver as error:
        raise InputError(f"There is no GPU {numbers[0]}: {error}. Leave out --gpus to use the CPU.") from None
    for number in numbers:
        if not 0 <= number < len(visible):
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            seen = ", ".join(f"{gpu.number} ({gpu.name})" for gpu in visible) or "none"
            why = "" if listed is None else f" with CUDA_VISIBLE_DEVICES={listed!r}"
            raise InputError(
                f"There is no GPU {number}: this process sees {seen}{why}. "
                "Change --gpus, or leave it out to use the CPU."
            )
    return [visible[number] for number in numbers]


def gpu_use(gpus: Sequence[Gpu]) -> list[GpuUse]:
    """What each GPU is doing. One that has stopped answering gets an `error`, and hides no other."""
    if not gpus:
        return []
    try:
        with nvml():
            return [_use(gpu) for gpu in gpus]
    except NoDriver as error:
        return [GpuUse(error=str(error)) for _ in gpus]


def _use(gpu: Gpu) -> GpuUse:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    except pynvml.NVMLError as error:
        return GpuUse(error=str(error))
    return GpuUse(
        memory_bytes=None if memory is None else memory.total,
        memory_used_bytes=None if memory is None else memory.used,
        busy_percent=None if rates is None else rates.gpu,
        pids=tuple(process.pid for process in processes or ()),
    )


def _optional(query: Callable[[Any], Any], subject: Any) -> Any:
    try:
        return query(subject)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission, pynvml.NVMLError_NotFound):
        return None
