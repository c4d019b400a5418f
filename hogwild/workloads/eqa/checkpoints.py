"""EmbodiedQA's checkpoints, and our own runs in their place: the CNN in one, and its flags."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import hogwild
from hogwild.workloads.eqa.models import FrameEncoder


def cnn_weights(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """What `FrameEncoder` uses of a CNN's or a whole model's state. Older files lack the batch counts."""
    named = {key.removeprefix("module.").removeprefix("cnn."): value for key, value in state.items()}
    return {
        key: value.float().clone(memory_format=torch.contiguous_format)
        for key, value in named.items()
        if key.startswith("conv_block") and not key.endswith("num_batches_tracked")
    }


def frozen_cnn(
    weights: Mapping[str, torch.Tensor], size: tuple[int, ...], source: str | Path
) -> FrameEncoder:
    cnn = FrameEncoder(*size)
    for key, own in cnn_weights(cnn.state_dict()).items():
        if key not in weights or weights[key].shape != own.shape or not weights[key].isfinite().all():
            raise hogwild.InputError(
                f"{source} has no finite {key} of shape {tuple(own.shape)}. "
                "Give a checkpoint of EmbodiedQA's CNN, or of a 'ques,image' model."
            )
    cnn.load_state_dict(weights, strict=False)
    return cnn.freeze()


def model_options(path: Path) -> dict[str, Any]:
    """`input_type`, and `num_frames` where the checkpoint records it."""
    options: dict[str, Any] = {}
    options["input_type"] = "ques" if "rnn.embed.weight" in hogwild.load_state_dict(path) else "ques,image"
    flags = {}
    if (path / "config.toml").is_file():
        flags = tomllib.loads((path / "config.toml").read_text()).get("task", {})
    elif path.is_file() and path.suffix != ".safetensors":
        flags = torch.load(path, map_location="cpu", weights_only=True).get("args", {})
    return options | {name: flags[name] for name in ["num_frames"] if name in flags}


def load_whole(model: torch.nn.Module, path: str) -> None:
    """Every weight of the model must be in the checkpoint, which also has heads that answering never used."""
    state = hogwild.load_state_dict(path)
    for key, own in model.state_dict().items():
        if not key.endswith("num_batches_tracked") and (key not in state or state[key].shape != own.shape):
            raise hogwild.InputError(
                f"{path} has no {key} of shape {tuple(own.shape)}. "
                "Use the vocabulary and the size of frames that it was trained with."
            )
    model.load_state_dict(state, strict=False)
