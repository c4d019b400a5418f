"""Questions from tables, and their frames from a folder or zip of images."""

import ast
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

import hogwild
from hogwild.readers.images import is_litter
from hogwild.readers.tables import read_table
from hogwild.readers.text import excerpt, line_error
from hogwild.workloads.eqa import files
from hogwild.workloads.eqa.build import Question, answer_token, tokenise
from hogwild.workloads.eqa.frames import Route

COLUMNS: dict[str, Sequence[str]] = {
    "question": ("question", "question_text"),
    "answer": ("answer", "answer_text"),
    "env": ("env", "environment", "env_id", "house", "house_id", "scene", "scene_id"),
    "images": ("images", "image", "image_paths", "image_path", "frames", "frame"),
    "split": ("split",),
    "idx": ("idx",),
}
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ["val", "valid", "validation", "dev"], "val"
)


class ImageSource:
    """A folder or a zip archive, in which a table names images."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._members: dict[str, str] | None = None
        if path.is_dir():
            return
        try:
            with zipfile.ZipFile(path) as archive:
                names = [member.filename for member in archive.infolist() if not member.is_dir()]
        except (OSError, zipfile.BadZipFile):
            raise hogwild.InputError(f"{path} is not a folder or a whole zip archive. Check it.") from None
        paths = {name: PurePosixPath(name.replace("\\", "/")) for name in names}
        paths = {name: path for name, path in paths.items() if not any(map(is_litter, path.parts))}
        self._members = {str(path): name for name, path in paths.items()}
        if len({path.parts[0] for path in paths.values()}) == 1:  # Zipping a folder puts its name in front.
            self._members = {"/".join(path.parts[1:]): name for name, path in paths.items()} | self._members

    def find(self, name: str) -> str | None:
        """The one spelling of the image that a table calls by this name."""
        name = str(PurePosixPath(name.strip().replace("\\", "/")))
        if self._members is not None:
            return self._members.get(name)
        return name if os.path.isfile(self.path / name) else None

    def read(self, names: Iterable[Any]) -> Iterator[tuple[str, Path | bytes]]:
        if self._members is None:
            yield from ((name, self.path / name) for name in names)
            return
        with zipfile.ZipFile(self.path) as archive:
            for name in names:
                try:
                    content = archive.read(name)
                except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
                    raise hogwild.InputError(f"Cannot unpack {name} from {self.path}: {error}.") from None
                yield name, content


def read_questions(
    tables: Mapping[str, Path], images: ImageSource | None, renamed: Mapping[str, str]
) -> list[Question]:
    """`tables` gives each file by the split of its rows; a `split` column in the "train" file beats that."""
    columns = _columns(renamed, ["question", "answer", "env", "images", "split"])
    optional = {"env", "split"} if images else {"images", "split"}
    questions: list[Question] = []
    for split, path in tables.items():
        for line, (text, answer, env, cell, marked) in read_table(
            path, columns, optional=optional - {*renamed}
        ):
            for name, value in {"question": text, "answer": answer, "env": env, "split": marked}.items():
                if value is not None and not (isinstance(value, str) and value):
                    raise line_error(path, line, f"the {name} is {excerpt(value)}. Give one piece of text.")
            if not tokenise(text):
                raise line_error(path, line, f"the question {text!r} has no words. Write it out.")
            own_split = split if marked is None else _SPLITS.get(marked.lower())
            if own_split is None or split not in ("train", own_split):
                wanted = "train, val or test" if split == "train" else f"{split}, as the file is given for it"
                raise line_error(path, line, f"the split is {marked!r}. Write {wanted}.")
            frames = _find_images(cell, images, path, line) if images else []
            env = frames[-1] if env is None else env
            questions.append(Question(own_split, env, len(questions), frames, text, answer_token(answer)))
    if not any(question.split == "train" for question in questions):
        raise hogwild.InputError(f"{tables['train']} has no rows of the train split. Add some.")
    return questions


def read_routes(folder: Path, table: Path, images: ImageSource, renamed: Mapping[str, str]) -> list[Route]:
    """The frames of the questions that a folder already holds, from a table of env, idx and images."""
    given: dict[tuple[str, str], list[str]] = {}
    for line, (env, idx, cell) in read_table(table, _columns(renamed, ["env", "idx", "images"])):
        if (str(env), str(idx)) in given:
            raise line_error(table, line, f"question {idx} of {env!r} has a row already. Keep one.")
        given[str(env), str(idx)] = _find_images(cell, images, table, line)
    paths = files.locate(folder)
    vocabulary = files.read_vocabulary(paths["vocab"])
    ids = {s: files.read_questions(paths[s], vocabulary).ids for s in files.SPLITS if paths[s].exists()}
    routes = []
    for split, envs in files.read_envs(paths["data"], {split: len(ids[split]) for split in ids}).items():
        for env, idx in dict.fromkeys(zip(envs, ids[split].tolist(), strict=True)):
            if (env, str(idx)) not in given:
                raise hogwild.InputError(f"{table} has no row for {split} question {idx} of {env!r}. Add it.")
            routes.append(Route(split, env, idx, given[env, str(idx)]))
    if not routes:
        raise hogwild.InputError(f"{folder} has no train.h5, val.h5 or test.h5. Give the folder that does.")
    return routes


def _columns(renamed: Mapping[str, str], wanted: Sequence[str]) -> dict[str, str | Sequence[str]]:
    if unknown := sorted(renamed.keys() - set(wanted)):
        raise hogwild.InputError(f"--column {unknown[0]} is not read here. Choose from: {', '.join(wanted)}.")
    return {key: renamed.get(key, COLUMNS[key]) for key in wanted}


def _find_images(cell: Any, images: ImageSource, path: Path, line: int) -> list[str]:
    """A cell is one path, a list, a list as JSON or Python prints it, or paths between separators."""
    if isinstance(cell, str):
        if whole := images.find(cell):
            return [whole]
        if not cell.startswith("["):
            separator = next((mark for mark in ";|\n," if mark in cell), None)
            cell = [name for name in cell.split(separator) if name.strip()] if separator else _by_spaces(cell)
        else:
            try:
                cell = ast.literal_eval(cell)
            except (ValueError, SyntaxError, RecursionError):
                raise line_error(path, line, f"{excerpt(cell)} is not a list. Write a.jpg;b.jpg.") from None
    if not isinstance(cell, list) or not cell or not all(isinstance(name, str) for name in cell):
        raise line_error(path, line, f"the images are {excerpt(cell)}. Give one or more paths.")
    found = []
    for name in cell:
        if (spelling := images.find(name)) is None:
            raise line_error(path, line, f"the image {name.strip()!r} is not in {images.path}. Add it.")
        found.append(spelling)
    return found


def _by_spaces(cell: str) -> list[str]:
    """Splits only after a file's suffix, since names have spaces in them too."""
    return re.split(r"(?<=\.\w{3})\s+|(?<=\.\w{4})\s+", cell)


def hold_out(questions: Sequence[Question], share: float, seed: int) -> list[Question]:
    """Moves whole training environments to "val", so that it measures what is learnt about unseen ones."""
    envs = sorted({question.env for question in questions if question.split == "train"})
    if len(envs) < 2:
        raise hogwild.InputError(
            "There is one training environment, so none can be held out. Use --holdout 0."
        )
    count = min(len(envs) - 1, max(1, round(share * len(envs))))
    held = {envs[number] for number in np.random.default_rng(seed).permutation(len(envs))[:count]}
    return [replace(q, split="val") if q.split == "train" and q.env in held else q for q in questions]
