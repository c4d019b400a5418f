"""Made-up scenes, whose questions can be answered only from their regions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hogwild.workloads.vcr.regions import LOCATION

IMAGES = {"train": 600, "val": 100, "test": 100}
FEATURES = 32
NOISE = 0.5
CANDIDATES = 4
KINDS = 5
# Per topic: the question, the form of an answer, and per kind of scene the answer and what gives it away.
_TOPICS: list[tuple[list[Any], list[Any], dict[str, str]]] = [
    (
        ["Where", "are", [0, 1], "?"],
        ["At", "the"],
        {"beach": "sand", "farm": "barn", "station": "train", "library": "shelf", "rink": "ice"},
    ),
    (
        ["What", "is", [0], "doing", "?"],
        [[0], "is"],
        {"surfing": "board", "digging": "spade", "waiting": "clock", "reading": "book", "skating": "blade"},
    ),
    (
        ["How", "does", [1], "feel", "?"],
        [[1], "feels"],
        {"hot": "sun", "tired": "sweat", "bored": "yawn", "calm": "smile", "cold": "scarf"},
    ),
]


@dataclass(frozen=True)
class Scenes:
    """Stands in for `RegionFiles`. An image has one region per topic, and one or two that are only noise."""

    seed: int
    size: int = FEATURES

    def _scene(self, image: str) -> tuple[np.random.Generator, int]:
        rng = np.random.default_rng([self.seed, *image.encode()])
        return rng, int(rng.integers(KINDS))

    def __call__(self, image: str) -> dict[str, np.ndarray]:
        rng, kind = self._scene(image)
        looks = np.random.default_rng(self.seed).normal(size=(KINDS, len(_TOPICS), self.size))
        features = np.concatenate([looks[kind], np.zeros((rng.integers(1, 3), self.size))])
        features = rng.permutation(features + rng.normal(scale=NOISE, size=features.shape))
        return {
            "features": features[None].astype(np.float32),
            "locations": rng.random((1, len(features), LOCATION), np.float32),
            "counts": np.array([len(features)]),
        }

    def records(self, split: str) -> Iterator[dict[str, Any]]:
        for number in range(IMAGES[split]):
            image = f"{split}-{number}"
            rng, truth = self._scene(image)
            for topic, (question, answer, things) in enumerate(_TOPICS):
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
