"""Checkpoint folders: written whole or not at all, checksummed, and pruned only after a good write."""

import errno
import hashlib
import json
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hogwild.errors import InputError
from hogwild.runs.files import NewerFormat, read_json, strict, sync_to_disk, write_json

FORMAT = 1
_NAME = re.compile(r"(last|best)-(\d+)-step\d+")


@dataclass(frozen=True)
class Checkpoint:
    """One that has been verified."""

    path: Path
    step: int
    keys: dict[str, str]
    state: dict[str, Any]
    digest: str
    """Of the weights."""

    def open(self, part: str) -> Any:
        return safe_open(self.path / f"{part}.safetensors", "pt")

    def state_dict(self) -> dict[str, Tensor]:
        with self.open("weights") as file:  # Its own tensors would go on reading the file.
            tensors = {name: file.get_tensor(name).clone() for name in set(self.keys.values())}
        return {key: tensors[name] for key, name in self.keys.items()}


def listed(run_dir: Path, kind: str) -> list[Path]:
    """The checkpoints of one kind, newest first."""
    found = [
        (int(match[2]), path)
        for match, path in _entries(run_dir)
        if match[1] == kind and _NAME.match(path.name)
    ]
    return [path for _, path in sorted(found, reverse=True)]


def _entries(run_dir: Path) -> list[tuple[re.Match[str], Path]]:
    return [
        (match, path) for path in (run_dir / "checkpoints").glob("*") if (match := _NAME.search(path.name))
    ]


def next_path(run_dir: Path, kind: str, step: int) -> Path:
    serial = 1 + max((int(match[2]) for match, _ in _entries(run_dir)), default=0)
    return run_dir / "checkpoints" / f"{kind}-{serial:06d}-step{step}"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(manifest: Mapping[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write(
    run_dir: Path,
    kind: str,
    step: int,
    parts: Mapping[str, Mapping[str, Tensor]],
    keys: Mapping[str, str],
    state: Mapping[str, Any],
    keep: int,
) -> Path:
    """Raises OSError if the disk is full, and then leaves the folder as it was."""
    folder, partial = run_dir / "checkpoints", run_dir / "checkpoints" / ".partial"
    path = next_path(run_dir, kind, step)
    shutil.rmtree(partial, ignore_errors=True)  # A killed launcher's.
    try:
        partial.mkdir(parents=True)
        digests = {}
        for part, tensors in parts.items():
            file = partial / f"{part}.safetensors"
            save_tensors(tensors, file)
            digests[file.name] = _sha256(file)
        manifest = strict({"format": FORMAT, "step": step, "keys": keys, "sha256": digests, "state": state})
        write_json(partial / "state.json", manifest | {"checksum": _checksum(manifest)})
        partial.rename(path)
        sync_to_disk(folder)
        for old in listed(run_dir, kind)[keep:]:
            shutil.rmtree(old.rename(partial))  # Renamed first, so that no half of one is ever listed.
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return path


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # What the umask gives; safetensors makes its files private.
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(errno.EIO, str(error)) from error
    path.chmod(mode)
    sync_to_disk(path)


def verify(path: Path) -> Checkpoint:
    manifest = read_json(path / "state.json", FORMAT)
    if manifest.get("checksum") != _checksum(manifest):
        raise InputError(f"{path / 'state.json'} does not match its checksum.")
    for name, digest in manifest["sha256"].items():
        if not (path / name).is_file() or _sha256(path / name) != digest:
            raise InputError(f"{path / name} is missing or does not match its checksum.")
    return Checkpoint(
        path, manifest["step"], manifest["keys"], manifest["state"], manifest["sha256"]["weights.safetensors"]
    )


def newest(run_dir: Path, kind: str, on_damage: Callable[[Path, str], None]) -> Checkpoint | None:
    """The newest whole checkpoint; None if there never was one, and an error if all are damaged."""
    problems = []
    for path in listed(run_dir, kind):
        try:
            checkpoint = verify(path)
        except NewerFormat:
            raise
        except (InputError, FileNotFoundError) as error:
            if not path.exists():  # A live run has just pruned it, so there is a newer one.
                return newest(run_dir, kind, on_damage)
            problems.append((path, str(error)))
        else:
            for damaged, problem in problems:
                on_damage(damaged, f"{problem} Using the checkpoint before it, at step {checkpoint.step}.")
            return checkpoint
    if problems:
        raise InputError(f"Every '{kind}' checkpoint in {run_dir} is damaged. {problems[0][1]}")
    return None


def set_aside(path: Path) -> None:
    """Keeps a damaged checkpoint for its owner to look at, where it no longer counts as one."""
    path.rename(path.with_name(f"damaged-{path.name}"))
