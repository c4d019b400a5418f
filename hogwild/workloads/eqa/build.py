"""Writes the folder that the task reads, from questions and frames of any origin."""

import json
import re
import string
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from hogwild.readers.images import Size, read_image, usual_size
from hogwild.workloads.eqa import files
from hogwild.workloads.eqa.frames import Frames, Route, write_frames
from hogwild.workloads.folders import new_folder
from hogwild.workloads.unspaced import UNSPACED

UPSTREAM_SIDE = 224
_PUNCTUATION = string.punctuation + "\u00bf\u00a1\u201c\u201d\u2018\u2019\u3001\u3002"
_CONTROL = re.compile(r"[\x00-\x1f]")
_FIRST_ACTION, _FORWARD, _STOP = 1, 2, 5

Encoded = Iterable[tuple[Hashable, Path | bytes]]
"""Named image files."""


@dataclass(frozen=True)
class Question(Route):
    text: str
    answer: str


def tokenise(text: str) -> list[str]:
    """Words without the punctuation around them. In a script that has no spaces, each character is one."""
    words = (word.strip(_PUNCTUATION) for word in UNSPACED.sub(r" \g<0> ", _plain(text)).split())
    return [word for word in words if word]


def answer_token(text: str) -> str:
    return "_".join(_plain(text).split())


def _plain(text: str) -> str:
    return _CONTROL.sub(" ", unicodedata.normalize("NFKC", text).lower())


def decode(images: Encoded, size: Size | None) -> Frames:
    """Without a `size`: the commonest among the first images, reduced to fit upstream's."""
    images = iter(images)
    first = list(islice(images, 32))
    for name, source in chain(first, images):
        size = size or usual_size(((source, str(name)) for name, source in first), UPSTREAM_SIDE)
        yield name, read_image(source, size, str(name)).transpose(1, 2, 0)


def write_folder(
    folder: Path,
    questions: Sequence[Question],
    frames: Frames | None,
    *,
    answers: Sequence[str] | None = None,
    generated: bool = False,
) -> files.Vocabulary:
    """Words come from the training questions. Answers come from all, so that every row can be scored."""
    words = {word for question in questions if question.split == "train" for word in tokenise(question.text)}
    vocabulary = files.Vocabulary(
        [*files.SPECIAL_WORDS, *sorted(words)], list(answers or sorted({q.answer for q in questions}))
    )
    with new_folder(folder) as partial:
        paths = files.locate(partial)
        _write_questions(paths, questions, vocabulary)
        if frames is not None:
            write_frames(paths["frames"], questions, frames, generated=generated)
    return vocabulary


def _write_questions(
    paths: dict[str, Path], questions: Sequence[Question], vocabulary: files.Vocabulary
) -> None:
    import h5py

    numbers = vocabulary.as_json()
    word_numbers, answer_numbers = numbers.values()
    words = _padded(
        [
            [*(word_numbers.get(word, files.UNKNOWN) for word in tokenise(q.text)), files.END]
            for q in questions
        ]
    )
    # No answering model reads actions, poses or boxes. These stand in for them, to complete the layout.
    actions = _padded([[_FIRST_ACTION, *[_FORWARD] * (len(q.frames) - 1), _STOP] for q in questions])
    envs = {env: number for number, env in enumerate(dict.fromkeys(q.env for q in questions))}
    data: dict[str, Any] = {"envs": list(envs)}
    for split in files.SPLITS:
        rows = [row for row, question in enumerate(questions) if question.split == split]
        data[f"{split}_env_idx"] = [envs[questions[row].env] for row in rows]
        data[f"{split}_pos_queue"] = data[f"{split}_boxes"] = [[]] * len(rows)
        if rows:
            with h5py.File(paths[split], "w", locking=False) as file:
                file["idx"] = np.array([questions[row].id for row in rows], np.int64)
                file["questions"] = words[rows]
                file["answers"] = np.array([answer_numbers[questions[row].answer] for row in rows], np.int64)
                file["action_labels"] = actions[rows]
                file["action_lengths"] = (actions[rows, 1:] != 0).sum(axis=1, dtype=np.int16)
    paths["vocab"].write_text(json.dumps(numbers))
    paths["data"].write_text(json.dumps(data))


def _padded(rows: list[list[int]]) -> np.ndarray:
    fits_upstream = max(map(max, rows)) <= np.iinfo(np.int16).max
    array = np.zeros((len(rows), max(map(len, rows))), np.int16 if fits_upstream else np.int32)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array
