"""The launcher's interpreter-wide state, carried over to the processes that it starts."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from hogwild.runs import importer
from hogwild.runs.sources import Sources

_SWITCHES = [
    *(("cudnn", key) for key in ("enabled", "benchmark", "deterministic")),
    *((name, "fp32_precision") for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")),
    ("mkldnn", "enabled"),
]


def _older_precision() -> list[tuple[Callable[[Any], None], Any]]:
    """torch has two sets of switches for TF32, and reading the older raises unless they agree."""
    found: list[tuple[Callable[[Any], None], Any]] = []
    with suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            found.append((torch.set_float32_matmul_precision, precision))
    with suppress(RuntimeError):
        if not torch.backends.cudnn.allow_tf32:
            found.append((_allow_cudnn_tf32, False))
    return found


def _allow_cudnn_tf32(allowed: bool) -> None:
    torch.backends.cudnn.allow_tf32 = allowed


def _backend(name: str) -> Any:
    found: Any = torch.backends
    for part in name.split("."):
        found = getattr(found, part)
    return found


@dataclass
class Surroundings:
    """What a fresh interpreter lacks to behave as the launcher does."""

    sources: Sources
    path: list[str] = field(default_factory=lambda: list(sys.path))
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    cwd: str = field(default_factory=os.getcwd)
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    deterministic: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)
    warn_only: bool = field(default_factory=torch.is_deterministic_algorithms_warn_only_enabled)
    anomalies: bool = field(default_factory=torch.is_anomaly_enabled)
    switches: dict[tuple[str, str], Any] = field(
        default_factory=lambda: {key: getattr(_backend(key[0]), key[1]) for key in _SWITCHES}
    )

    precision: list[tuple[Callable[[Any], None], Any]] = field(default_factory=_older_precision)

    def adopt(self, environment: Mapping[str, str]) -> None:
        sys.path[:], sys.argv[:] = self.path, self.argv
        os.chdir(self.cwd)
        os.environ.clear()
        os.environ.update({**self.environment, **environment})
        importer.install(self.sources)
        torch.set_default_dtype(self.dtype)
        torch.set_anomaly_enabled(self.anomalies)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.warn_only)
        for setter, value in self.precision:
            setter(value)
        for (name, key), value in self.switches.items():
            if getattr(_backend(name), key) != value:
                setattr(_backend(name), key, value)
