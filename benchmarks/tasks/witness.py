"""Fashion-MNIST with evidence: which samples were applied, how far the run is, and when each rank began."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.tasks.fashion import Fashion
from benchmarks.tasks.notes import Notes


class Witness(Fashion):
    """Counts each sample's updates per epoch in a frozen parameter. The tally is thus saved and rolled
    back with the weights: a resume that skipped what its checkpoint lacks would leave zeros in it.

    With `brake_s`, each step takes that much longer while a fault is overdue, so that a short run cannot
    end before all have been dealt.
    """

    def __init__(self, data: str, notes: str, brake_s: float = 0.0) -> None:
        super().__init__(data)
        self.notes, self.brake_s = Path(notes), brake_s
        self._notes: Notes | None = None

    def build_model(self) -> nn.Module:
        model = super().build_model()
        shape = (self.context.config.epochs or 0, len(self._read("train-labels-idx1-ubyte")))
        model.tally = nn.Parameter(torch.zeros(shape, dtype=torch.uint8), requires_grad=False)
        return model

    def train_data(self) -> TensorDataset:
        images, labels = super().train_data().tensors
        return TensorDataset(images, labels, torch.arange(len(labels)))

    def step(self, model: nn.Module, batch: Any) -> Any:
        if model.training:
            self._samples = batch[2]
            if self.brake_s and self._notes and self._notes.fault_overdue:
                time.sleep(self.brake_s)
        return super().step(model, batch)

    def after_update(self, model: Any, rows: dict[str, torch.Tensor]) -> None:
        model.tally[self.context.epoch, self._samples] += 1
        self._notes = self._notes or Notes(self.notes)  # Opened here, since a mapping cannot be shipped.
        self._notes.finished(self.context.rank or 0, self.context.step)
