"""The hardware and versions that a figure was measured on."""

import os
import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import pynvml

import hogwild


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def _cpu() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _gpus() -> list[str]:
    """Asks NVML and not torch, since a process that has touched CUDA cannot fork peers."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [str(pynvml.nvmlDeviceGetName(handle)) for handle in handles]
        finally:
            pynvml.nvmlShutdown()
    return []


def describe() -> dict[str, Any]:
    return {
        "cpu": _cpu(),
        "cores": len(cores()),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpus": _gpus(),
        "python": platform.python_version(),
        "torch": version("torch"),
        "numba": version("numba"),
        "hogwild": hogwild.__version__,
    }


def sentence(machine: dict[str, Any]) -> str:
    gpus = "".join(f", {name}" for name in machine["gpus"])
    versions = ", ".join(f"{name} {machine[name]}" for name in ("python", "torch", "numba", "hogwild"))
    return f"{machine['cores']} cores of {machine['cpu']}, {machine['memory_gb']} GB{gpus}; {versions}."
