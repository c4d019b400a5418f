"""A whole task: telling two spirals apart.

python examples/spirals.py
hogwild-launch --task examples/spirals.py:Spirals --workers 4 --set task.width=128
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import hogwild


def spirals(count: int) -> TensorDataset:
    labels, radius = torch.randint(2, (count,)), 0.2 + torch.rand(count)
    angle = 8 * radius + torch.pi * labels + 0.2 * torch.randn(count)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)


class Spirals(hogwild.Task):
    defaults = {"lr": 0.005, "epochs": 5, "schedule.kind": "cosine", "eval.metric": "accuracy"}

    def __init__(self, width: int = 64):
        self.width = width

    def build_model(self):
        width = self.width
        return nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
        )

    def train_data(self):
        return spirals(20_000)

    def val_data(self):
        return spirals(2_000)

    def step(self, model, batch):
        points, labels = batch
        logits = model(points)
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": accuracy}


if __name__ == "__main__":
    print(hogwild.fit(Spirals(), workers=2).eval)
