"""A small model on far more frames than the env cache may hold."""

import time
from typing import Any

import numpy as np
import torch
from torch import nn

import hogwild

SIDE, CLASSES, ENV_FRAMES = 128, 10, 128
ENV_BYTES = ENV_FRAMES * 3 * SIDE * SIDE


class Frames(hogwild.Task):
    """Loading an environment writes every byte of it, and then waits, as for a disk, until `load_s` is up."""

    def __init__(self, envs: int, load_s: float = 0.0) -> None:
        self.envs, self.load_s = envs, load_s

    def build_model(self) -> nn.Module:
        convolutions = [nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Conv2d(8, 16, 4, stride=4), nn.ReLU()]
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(16 * (SIDE // 16) ** 2, CLASSES))

    def train_data(self) -> hogwild.EnvDataset:
        return hogwild.EnvDataset(np.arange(self.envs).repeat(ENV_FRAMES), self.load)

    def load(self, env: int) -> dict[str, np.ndarray]:
        done = time.monotonic() + self.load_s
        generator = np.random.default_rng(env)
        labels = generator.integers(CLASSES, size=ENV_FRAMES)
        frames = generator.integers(128, size=(3, SIDE, SIDE), dtype=np.uint8) + 12 * labels.astype(
            np.uint8
        ).reshape(-1, 1, 1, 1)
        time.sleep(max(0.0, done - time.monotonic()))
        return {"frames": frames, "labels": labels}

    def step(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch["frames"].float().div_(255)), batch["labels"])
