"""Made-up scenes, whose questions can be answered only from their regions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hogwild.workloads.vcr.regions import LOCATION

IMAGES = {"train": 1000, "val": 100, "test": 100}
FEATURES = 32
NOISE = 0.3
CANDIDATES = 4
# Per topic: the question, the form of an answer, and each answer with the thing that gives it away.
_TOPICS: list[tuple[list[Any], list[Any], dict[str, str]]] = [
    (
        ["Where", "are", [0, 1], "?"],
        ["At", "the"],
        {"beach": "sand", "farm": "tractor", "station": "train", "library": "shelf", "pool": "water"},
    ),
    (
        ["What", "is", [0], "doing", "?"],
        [[0], "is"],
        {"reading": "book", "painting": "brush", "cycling": "bicycle", "eating": "fork", "calling": "phone"},
    ),
    (
        ["What", "season", "is", "it", "?"],
        ["It", "is"],
        {"spring": "blossom", "summer": "sunshade", "autumn": "pumpkin", "winter": "snow"},
    ),
]


@dataclass(frozen=True)
class Scenes:
    """Stands in for `RegionFiles`. An image has one region per topic, and one that is only noise."""

    seed: int
    size: int = FEATURES

    def _scene(self, image: str) -> tuple[np.random.Generator, list[int]]:
        rng = np.random.default_rng([self.seed, *image.encode()])
        return rng, [int(rng.integers(len(things))) for *_, things in _TOPICS]

    def __call__(self, image: str) -> dict[str, np.ndarray]:
        rng, truths = self._scene(image)
        looks = np.random.default_rng(self.seed).normal(size=(len(_TOPICS), 5, self.size))
        features = np.concatenate([looks[np.arange(len(_TOPICS)), truths], np.zeros((1, self.size))])
        features = rng.permutation(features + rng.normal(scale=NOISE, size=features.shape))
        return {
            "features": features[None].astype(np.float32),
            "locations": rng.random((1, len(features), LOCATION), np.float32),
            "counts": np.array([len(features)]),
        }

    def records(self, split: str) -> Iterator[dict[str, Any]]:
        for number in range(IMAGES[split]):
            image = f"{split}-{number}"
            rng, truths = self._scene(image)
            for topic, ((question, answer, things), truth) in enumerate(zip(_TOPICS, truths, strict=True)):
                record = {
                    "annot_id": f"{split}-{number * len(_TOPICS) + topic}",
                    "metadata_fn": image,
                    "objects": ["person", "person"],
                    "question": question,
                }
                forms = {"answer": (answer, [*things]), "rationale": (["Note", "the"], [*things.values()])}
                for kind, (start, words) in forms.items():
                    wrong = rng.permutation([at for at in range(len(words)) if at != truth])
                    order = rng.permutation([truth, *wrong[: CANDIDATES - 1]]).tolist()
                    record[f"{kind}_choices"] = [[*start, words[at]] for at in order]
                    if split != "test":
                        record[f"{kind}_label"] = order.index(truth)
                yield record
