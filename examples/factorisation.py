"""Matrix factorisation with sparse tables: a step reads and writes only the rows of its batch.

    hogwild-launch --task examples/factorisation.py:Factorisation --set task.ratings=ratings.csv

The file is a table of user, item and rating, such as MovieLens's. Without one, ratings are generated.
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split

import hogwild
from hogwild.readers.tables import read_table  # Not public: use pandas or csv in your own task.


class Factors(nn.Module):
    """The last column of each table is a bias."""

    def __init__(self, users: int, items: int, width: int, mean: float):
        super().__init__()
        self.users = nn.Embedding(users, width + 1, sparse=True)
        self.items = nn.Embedding(items, width + 1, sparse=True)
        self.register_buffer("mean", torch.tensor(mean))
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, users, items):
        user, item = self.users(users), self.items(items)
        return self.mean + user[:, -1] + item[:, -1] + (user[:, :-1] * item[:, :-1]).sum(1)


def read(path: str):
    columns = {"user": ("user", "user_id"), "item": ("item", "item_id", "movie_id"), "rating": "rating"}
    places = {width: {"user": 1, "item": 2, "rating": 3} for width in (3, 4)}  # If it has no header.
    users, items, scores = zip(*(row for _, row in read_table(path, columns, positions=places)), strict=True)
    return users, items, np.array(scores, float)


def generated(count: int = 100_000):
    random = np.random.default_rng(0)
    users, items = random.integers(500, size=(2, count))
    tastes = random.normal(size=(2, 500, 4))
    return users, items, 3 + 0.5 * (tastes[0, users] * tastes[1, items]).sum(1)


class Factorisation(hogwild.Task):
    defaults = {
        "optimizer": "adagrad",
        "lr": 0.1,
        "batch_size": 256,
        "optim.weight_decay": 5e-4,  # Rows decay only in the steps that touch them.
        "eval.metric": "rmse",
    }

    def __init__(self, ratings: str | None = None, width: int = 32):
        self.ratings, self.width = ratings, width

    def prepare(self):
        *names, scores = read(self.ratings) if self.ratings else generated()
        users, items = (torch.from_numpy(np.unique(ids, return_inverse=True)[1]) for ids in names)
        scores = torch.from_numpy(scores).float()
        self.train, self.val = random_split(TensorDataset(users, items, scores), [0.9, 0.1])
        self.sizes = int(users.max()) + 1, int(items.max()) + 1
        self.mean = scores[self.train.indices].mean().item()

    def build_model(self):
        return Factors(*self.sizes, self.width, self.mean)

    def train_data(self):
        return self.train

    def val_data(self):
        return self.val

    def step(self, model, batch):
        users, items, scores = batch
        return nn.functional.mse_loss(model(users, items), scores)

    def evaluate(self, model, batches):
        loss = super().evaluate(model, batches)["loss"]
        return {"loss": loss, "rmse": loss**0.5}
