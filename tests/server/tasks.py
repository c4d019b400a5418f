"""What the queue's tests train. It is copied into a lab's folder, as a user's file would be there."""

import time
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

import hogwild

VERSION = 1.0


class Line(hogwild.Task):
    """Fits y = 3x. While the file `slow` exists, it takes long enough to be steered."""

    defaults = {"optimizer": "sgd", "lr": 0.05, "batch_size": 8, "log.every_s": 0.1, "eval.batch_size": 4000}

    def __init__(self, slow: str = ""):
        self.slow = slow

    def build_model(self):
        print("a task may print")
        return torch.nn.Linear(1, 1)

    def train_data(self):
        inputs = torch.linspace(-1, 1, 8000)[:, None]
        return TensorDataset(inputs, 3 * inputs)

    val_data = train_data

    def step(self, model, batch):
        if self.slow and model.training and Path(self.slow).exists():
            time.sleep(0.1)
        return {"loss": (model(batch[0]) - batch[1]).square().mean(), "version": VERSION}
