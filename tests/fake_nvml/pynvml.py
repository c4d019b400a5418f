"""Stands in for NVML. The machine is the JSON file that FAKE_GPUS names, read anew at each nvmlInit:
a list of {"uuid", "name", and optionally "pids", "mig", "lost", "denied"}. No file means no driver."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

_devices = []


class NVMLError(Exception):
    pass


class NVMLError_NoPermission(NVMLError):
    pass


class NVMLError_NotFound(NVMLError):
    pass


class NVMLError_NotSupported(NVMLError):
    pass


def nvmlInit():
    try:
        _devices[:] = json.loads(Path(os.environ["FAKE_GPUS"]).read_text())
    except (KeyError, FileNotFoundError):
        raise NVMLError("Driver Not Loaded") from None


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return "580.1"


def nvmlDeviceGetCount():
    return sum(not device.get("mig") for device in _devices)


def nvmlDeviceGetHandleByIndex(index):
    if _devices[index].get("denied"):
        raise NVMLError_NoPermission("Insufficient Permissions")
    return _devices[index]


def nvmlDeviceGetHandleByUUID(uuid):
    for device in _devices:
        if device["uuid"] == uuid:
            if device.get("lost"):
                raise NVMLError("GPU is lost")
            return device
    raise NVMLError_NotFound("Not Found")


def nvmlDeviceGetUUID(device):
    return device["uuid"]


def nvmlDeviceGetName(device):
    return device["name"]


def nvmlDeviceGetMemoryInfo(device):
    return SimpleNamespace(total=24 << 30, used=len(device.get("pids", [])) * 5 << 30)


def nvmlDeviceGetUtilizationRates(device):
    if device.get("mig"):
        raise NVMLError_NotSupported("Not Supported")
    return SimpleNamespace(gpu=80 if device.get("pids") else 0)


def nvmlDeviceGetComputeRunningProcesses(device):
    return [SimpleNamespace(pid=pid) for pid in device.get("pids", [])]
