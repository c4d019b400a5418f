"""The frozen CNN, from one of EmbodiedQA's checkpoints or from a run."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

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
    cnn.register_load_state_dict_pre_hook(partial(_refuse_another, source))
    return cnn.freeze()


def _refuse_another(
    source: str | Path, cnn: FrameEncoder, state: Mapping[str, torch.Tensor], prefix: str, *_: object
) -> None:
    """The cache holds this CNN's features, which mean nothing to weights that were trained with another."""
    for key, own in cnn_weights(cnn.state_dict()).items():
        if prefix + key in state and not torch.equal(state[prefix + key].to(own), own):
            raise hogwild.InputError(
                f"These weights were trained with another CNN than task.cnn = '{source}'. Remove task.cnn, "
                "or set it to the run or file that the weights come from."
            )
