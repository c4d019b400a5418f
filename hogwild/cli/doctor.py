"""`hogwild doctor`: what this machine offers a run, and what will get in its way."""

import json
import mmap
import os
import platform
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import click

from hogwild import __version__
from hogwild.errors import InputError, format_bytes, requirements
from hogwild.server import terminal

_SHOWN = ("torch", "numpy", "numba", "h5py", "pyzmq", "safetensors", "pydantic")
_EXTRAS = ("server", "tensorboard", "huggingface")
_ASK_TORCH = "import torch; print(torch.version.cuda or '', torch.cuda.device_count(), sep=',')"


class Finding(NamedTuple):
    topic: str
    text: str
    level: Literal["ok", "warning", "error"] = "ok"


def _versions() -> Iterator[Finding]:
    system = f"{platform.system()} {platform.release()} on {platform.machine()}"
    yield Finding("versions", f"hogwild {__version__}, Python {platform.python_version()}, {system}")
    found = _installed(None)
    yield Finding("versions", ", ".join(f"{name} {found[name]}" for name in _SHOWN if found[name]))
    if missing := [name for name, version in found.items() if version is None]:
        yield Finding("versions", f"{', '.join(missing)} missing. Install hogwild again.", "error")
    extras = (f"{extra} {'yes' if all(_installed(extra).values()) else 'no'}" for extra in _EXTRAS)
    yield Finding("extras", ", ".join(extras))


def _installed(extra: str | None) -> dict[str, str | None]:
    """The version of each package that is needed; None for one that is missing."""
    from importlib.metadata import PackageNotFoundError, version

    found: dict[str, str | None] = dict.fromkeys(
        re.split(r"[^\w.-]", line)[0] for line in requirements(extra)
    )
    for name in found:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _cores() -> Iterator[Finding]:
    from hogwild.launch.leases import Leases, core, lease_folder
    from hogwild.launch.placement import allowed_cores, physical_core

    cores = allowed_cores()
    physical = len(set(map(physical_core, cores)))
    yield Finding(
        "cores", f"{len(cores)} of {os.cpu_count()} usable ({terminal.ranges(cores)}), {physical} physical"
    )
    if (quota := _cpu_quota()) < len(cores):
        advice = "More ranks than that slow each other down: set --workers."
        yield Finding("cores", f"a cgroup allows the time of only {quota:g} cores. {advice}", "warning")
    leased = [number for number in cores if Leases().others(core(number))]
    yield Finding(
        "cores", f"leased by other runs: {terminal.ranges(leased) if leased else 'none'} ({lease_folder()})"
    )


def _cpu_quota() -> float:
    """In cores, the lowest of the cgroups (version 2) that this process is in."""
    quotas = [float("inf")]
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for part in (group, *group.parents):
            with suppress(OSError, ValueError):  # No controller there, or "max".
                allowed_us, period_us = (Path("/sys/fs/cgroup") / part / "cpu.max").read_text().split()
                quotas.append(int(allowed_us) / int(period_us))
    return min(quotas)


def _gpus() -> Iterator[Finding]:
    from hogwild.launch import gpus

    try:
        visible = gpus.visible_gpus()
    except gpus.NoDriver as error:
        yield Finding("gpus", f"none: {error}. Runs use the CPU.")
        return
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    limited = "" if listed is None else f" with CUDA_VISIBLE_DEVICES={listed!r}"
    yield Finding("gpus", f"{len(visible)} visible{limited}, driver {gpus.driver_version()}")
    for gpu, use in zip(visible, gpus.gpu_use(visible), strict=True):
        if use.error:
            yield Finding("gpus", f"{gpu.number}: {gpu.name} does not answer: {use.error}", "warning")
        else:
            used, total = (format_bytes(size or 0) for size in (use.memory_used_bytes, use.memory_bytes))
            yield Finding(
                "gpus", f"{gpu.number}: {gpu.name}, {used} of {total} used, processes: {len(use.pids)}"
            )
    if visible:
        yield _torch_on_gpus(len(visible))


def _torch_on_gpus(visible: int) -> Finding:
    try:
        answer = subprocess.run(
            [sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True, timeout=120, check=True
        )
    except subprocess.SubprocessError:
        return Finding("gpus", 'torch does not load. See what `python -c "import torch"` says.', "error")
    cuda, seen = answer.stdout.splitlines()[-1].split(",")
    if not cuda:
        return Finding("gpus", "this torch has no CUDA. Install a CUDA build of it to use --gpus.", "warning")
    if int(seen) != visible:
        return Finding(
            "gpus", f"torch (CUDA {cuda}) sees {seen} of them. Is the driver new enough?", "warning"
        )
    return Finding("gpus", f"torch (CUDA {cuda}) sees them all")


def _memory() -> Iterator[Finding]:
    from hogwild.readers import memory

    yield Finding(
        "memory",
        f"{format_bytes(memory.available_bytes())} of {format_bytes(memory.limit_bytes())} available",
    )


def _shared_memory() -> Iterator[Finding]:
    with open(os.memfd_create("hogwild-doctor"), "r+b") as file:
        file.truncate(mmap.PAGESIZE)
        with mmap.mmap(file.fileno(), mmap.PAGESIZE) as block:
            block[0] = 1
    text = "memfd works, so weights and the cache do not depend on /dev/shm"
    with suppress(OSError):
        text += f" ({format_bytes(shutil.disk_usage('/dev/shm').free)} free)"
    yield Finding("shared memory", text)


def _limits() -> Iterator[Finding]:
    limits = (
        ("open files", resource.RLIMIT_NOFILE, "n", 1024),
        ("processes", resource.RLIMIT_NPROC, "u", 512),
        ("file size", resource.RLIMIT_FSIZE, "f", None),  # It also bounds a block of shared memory.
        ("address space", resource.RLIMIT_AS, "v", None),
    )
    for name, kind, flag, enough in limits:
        soft = resource.getrlimit(kind)[0]
        if soft == resource.RLIM_INFINITY:
            yield Finding("limits", f"{name}: unlimited")
        elif enough is not None and soft >= enough:
            yield Finding("limits", f"{name}: {soft:,}")
        else:
            amount = format_bytes(soft) if enough is None else f"{soft:,}"
            yield Finding(
                "limits", f"{name}: {amount}, which a run may exceed. Raise `ulimit -{flag}`.", "warning"
            )


_CHECKS: dict[str, Callable[[], Iterator[Finding]]] = {
    "versions": _versions,
    "cores": _cores,
    "gpus": _gpus,
    "memory": _memory,
    "shared memory": _shared_memory,
    "limits": _limits,
}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def doctor(as_json: bool) -> None:
    """Check this machine: cores, GPUs, shared memory, limits and versions. Exits with 1 on an error."""
    findings: list[Finding] = []
    for topic, check in _CHECKS.items():
        try:
            findings.extend(check())
        except (InputError, OSError, ImportError) as error:
            findings.append(Finding(topic, str(error), "error"))
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        topics = [finding.topic for finding in findings]
        rows = (
            (
                topic if topics.index(topic) == row else "",
                text if level == "ok" else f"{level.upper()}: {text}",
            )
            for row, (topic, text, level) in enumerate(findings)
        )
        click.echo(terminal.table(rows))
    sys.exit(1 if any(finding.level == "error" for finding in findings) else 0)
