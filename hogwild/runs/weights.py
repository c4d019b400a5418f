"""Reading weights from a run folder or a file, and writing a plain state dict."""

import os
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from hogwild.errors import InputError
from hogwild.runs import checkpoints
from hogwild.runs.files import new_file

_WRAPPERS = ("state_dict", "state", "model_state", "model_state_dict", "model")


def load_state_dict(
    path: str | os.PathLike[str], which: Literal["last", "best"] = "last"
) -> dict[str, Tensor]:
    """The weights of a run, for the plain model's `load_state_dict`.

    `path` may also be one checkpoint's folder, a safetensors file, or a torch file, which is read
    without running any code in it.
    """
    path = Path(path).expanduser()
    if which not in ("last", "best"):
        raise InputError(f"which={which!r} is not a checkpoint. Use 'last' or 'best'.")
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a run folder or a weights file.")
    single = path.is_file() or (path / "state.json").exists()
    if single and which == "best" and not path.resolve().name.startswith("best-"):
        raise InputError(f"{path} is one set of weights, with no 'best' to choose. Give the run folder.")
    if path.is_file():
        return _read_file(path)
    return (checkpoints.verify(path) if single else find_checkpoint(path, which)).state_dict()


def find_checkpoint(run_dir: Path, which: str) -> checkpoints.Checkpoint:
    found = checkpoints.newest(run_dir, which, lambda _, problem: warnings.warn(problem, stacklevel=1))
    if found is None:
        hint = " A run has one only if it was evaluated: use 'last'." if which == "best" else ""
        raise InputError(f"{run_dir} has no '{which}' checkpoint.{hint}")
    return found


def _read_file(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        content = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
    ) as error:
        raise InputError(
            f"{path} is not a weights file that can be read without running code ({type(error).__name__}). "
            "Save only the model's state_dict(), with torch.save or safetensors."
        ) from error
    if isinstance(content, Mapping):
        content = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)), content)
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise InputError(f"{path} holds no state dict, by itself or under any of {', '.join(_WRAPPERS)}.")
    return dict(content)


def export(state_dict: Mapping[str, Tensor], path: Path) -> None:
    """Writes safetensors if the name says so, and else a torch file."""
    with new_file(path) as partial:
        if path.suffix == ".safetensors":  # It cannot hold one tensor under two keys.
            checkpoints.save_tensors({key: tensor.clone() for key, tensor in state_dict.items()}, partial)
        else:
            with partial.open("wb") as file:
                torch.save(dict(state_dict), file)
