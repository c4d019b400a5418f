"""The `mlp` and `cnn` of the throughput tables, on Fashion-MNIST."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import hogwild
from benchmarks.tasks.synthetic import cnn, mlp
from hogwild.readers.idx import read_idx

MODELS = {"mlp": (mlp, (784,)), "cnn": (cnn, (1, 28, 28))}
MEAN, DEVIATION = 72.9, 90.0  # Of the training images' bytes.


class Fashion(hogwild.Task):
    defaults = {"batch_size": 32, "eval.metric": "accuracy", "eval.batch_size": 500}

    def __init__(self, data: str, model: str = "mlp") -> None:
        if model not in MODELS:
            raise hogwild.InputError(f"task.model = {model!r} should be one of {', '.join(MODELS)}.")
        self.folder, self.model = Path(data), model

    def build_model(self) -> nn.Module:
        return MODELS[self.model][0]()

    def train_data(self) -> TensorDataset:
        return self._split("train")

    def val_data(self) -> TensorDataset:
        return self._split("t10k")

    def step(self, model: nn.Module, batch: Any) -> Any:
        scores, labels = model(batch[0]), batch[1]
        loss = functional.cross_entropy(scores, labels)
        return (
            loss
            if model.training
            else {"loss": loss, "accuracy": (scores.argmax(1) == labels).float().mean()}
        )

    def _split(self, name: str) -> TensorDataset:
        images = self._read(f"{name}-images-idx3-ubyte").float().sub_(MEAN).div_(DEVIATION)
        return TensorDataset(
            images.view(-1, *MODELS[self.model][1]), self._read(f"{name}-labels-idx1-ubyte").long()
        )

    def _read(self, name: str) -> torch.Tensor:
        for path in (self.folder / name, self.folder / f"{name}.gz"):
            if path.is_file():
                return torch.from_numpy(read_idx(path))
        raise hogwild.InputError(
            f"{self.folder} has no {name}.gz. Give the folder of Fashion-MNIST's IDX files."
        )
