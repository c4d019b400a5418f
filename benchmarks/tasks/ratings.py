"""Matrix factorisation with biases on MovieLens ratings: the model of scikit-surprise's SVD."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import hogwild
from hogwild.readers.tables import read_table
from hogwild.readers.text import line_error

HELD_OUT = 0.1
INITIAL_DEVIATION = 0.05


class Factors(nn.Module):
    """Column 0 of each table is the bias. Two tables, since stock sparse optimisers pay by the table."""

    def __init__(self, users: int, items: int, factors: int, mean: float) -> None:
        super().__init__()
        self.mean = mean
        self.users, self.items = (nn.Embedding(rows, 1 + factors, sparse=True) for rows in (users, items))
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=INITIAL_DEVIATION)
            nn.init.zeros_(table.weight[:, 0])

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The predicted ratings, and the summed squares of the rows that made them."""
        user, item = self.users(users), self.items(items)
        size = user.square().sum() + item.square().sum()
        (user_bias, user), (item_bias, item) = (rows.tensor_split([1], dim=1) for rows in (user, item))
        return self.mean + (user_bias + item_bias).squeeze(1) + (user * item).sum(1), size


class Ratings(hogwild.Task):
    """Holds out a tenth of the ratings, the same ones whatever the seed."""

    defaults = {
        "batch_size": 256,
        "optimizer": "adagrad",
        "lr": 0.1,
        "eval.metric": "rmse",
        "eval.batch_size": 16384,
    }

    def __init__(self, data: str, factors: int = 63, decay: float = 0.05) -> None:
        self.path, self.factors, self.decay = Path(data), factors, decay

    def prepare(self) -> None:
        users: dict[str, int] = {}
        items: dict[str, int] = {}
        pairs, scores = [], []
        columns = {"user": "userId", "item": "movieId", "rating": "rating"}
        for line, (user, item, rating) in read_table(self.path, columns):
            pairs.append((users.setdefault(user, len(users)), items.setdefault(item, len(items))))
            scores.append(self._number(rating, line))
        self.sizes = len(users), len(items)
        self.scale = min(scores), max(scores)
        order = torch.from_numpy(np.random.default_rng(0).permutation(len(scores)))
        table = [*torch.tensor(pairs).T, torch.tensor(scores)]
        held = math.ceil(len(scores) * HELD_OUT)
        self.val, self.train = (
            TensorDataset(*(column[part] for column in table)) for part in order.tensor_split([held])
        )

    def build_model(self) -> nn.Module:
        return Factors(*self.sizes, self.factors, self.train.tensors[2].mean().item())

    def train_data(self) -> TensorDataset:
        return self.train

    def val_data(self) -> TensorDataset:
        return self.val

    def step(self, model: nn.Module, batch: Any) -> torch.Tensor:
        users, items, scores = batch
        predicted, size = model(users, items)
        return nn.functional.mse_loss(predicted, scores).add(size, alpha=self.decay / len(scores))

    def evaluate(self, model: nn.Module, batches: Iterable[Any]) -> dict[str, float]:
        errors = [model(users, items)[0].clamp(*self.scale) - scores for users, items, scores in batches]
        return {"rmse": torch.cat(errors).square().mean().sqrt().item()}

    def _number(self, text: str, line: int) -> float:
        try:
            if math.isfinite(rating := float(text)):
                return rating
        except ValueError:
            pass
        raise line_error(self.path, line, f"the rating {text!r} is not a number. Write it like 3.5.")
