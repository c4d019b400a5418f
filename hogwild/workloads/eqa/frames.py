"""`frames.h5`: a group for each environment, with its frames and each question's path through them."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import hogwild
from hogwild.readers.hdf5 import open_hdf5
from hogwild.workloads.eqa.files import SPLITS, read_integers

FORMAT = 1
PADDING = -1
_FRAMES_PER_WRITE = 256


def group_name(env: str) -> str:
    return env.replace("%", "%25").replace("/", "%2F") if env != "." else "%2E"


class FrameFile:
    """Reads the frames that end paths: the last `num_frames` of each, or all if that is None."""

    def __init__(self, path: Path, num_frames: int | None) -> None:
        if not path.is_file():
            raise hogwild.InputError(
                f"{path} is missing, and task.input_type = 'ques,image' needs frames. "
                "Add them with `hogwild prepare eqa`, or set task.input_type=ques."
            )
        self._path, self._num_frames = path, num_frames
        with open_hdf5(path) as file:
            version = file.attrs.get("format")
            if version != FORMAT:
                raise hogwild.InputError(
                    f"{path} has the attribute format = {version}, and this version of hogwild reads "
                    f"{FORMAT}. Build it with `hogwild prepare eqa`, or upgrade hogwild."
                )
            self.generated = bool(file.attrs.get("generated"))
        self.size: tuple[int, ...] = ()
        """Height and width; known once `paths` has been called."""

    def paths(self, split: str, envs: Sequence[str], ids: np.ndarray) -> np.ndarray:
        """For each question, its frames as rows of what `load` returns, oldest first, after any padding."""
        rows_of = defaultdict(list)
        for row, env in enumerate(envs):
            rows_of[env].append(row)
        found = {}
        with open_hdf5(self._path) as file:
            for env, rows in rows_of.items():
                group = self._group(file, env)
                known = read_integers(group, f"{split}_idx", 1).tolist()
                ends = self._ends(group, split)
                place = {question: place for place, question in enumerate(known)}
                if not len(place) == len(known) == len(ends):
                    raise self._fault(env, f"{split}_idx should name each row of {split}_paths once")
                for question in ids[rows].tolist():
                    if question not in place or (ends[place[question]] == PADDING).all():
                        raise self._fault(env, f"{split} question {question} has no frames")
                ends = ends[[place[question] for question in ids[rows].tolist()]]
                found[env] = np.where(ends == PADDING, PADDING, self._used(group, env).searchsorted(ends))
        paths = np.full((len(envs), max(ends.shape[1] for ends in found.values())), PADDING, np.int32)
        for env, ends in found.items():
            paths[rows_of[env], -ends.shape[1] :] = ends
        return paths

    def load(self, env: str) -> np.ndarray:
        """The environment's frames that some path ends with, N x H x W x 3."""
        with open_hdf5(self._path) as file:
            group = self._group(file, env)
            dataset, used = group["frames"], self._used(group, env)
            if _has_holes(dataset):  # HDF5 would fill them with black.
                raise self._fault(env, "some of its frames were never written")
            try:
                return dataset[()] if len(used) == len(dataset) else dataset[used]
            except OSError:
                corrupt = next((number for number in used if not _is_readable(dataset, number)), None)
                if corrupt is None:
                    raise
                raise self._fault(env, f"frame {corrupt} is corrupt") from None

    def _group(self, file: Any, env: str) -> Any:
        frames = file.get(f"{group_name(env)}/frames")
        if not hasattr(frames, "dtype"):
            raise self._fault(env, "it has no frames")
        self.size = self.size or frames.shape[1:3]
        if frames.dtype != np.uint8 or frames.shape[1:] != (*self.size, 3):
            raise self._fault(
                env, f"its frames are {frames.dtype} {frames.shape}, not uint8 N x H x W x 3 of one size"
            )
        return frames.parent

    def _ends(self, group: Any, split: str) -> np.ndarray:
        paths = read_integers(group, f"{split}_paths", 2)
        real = paths != PADDING
        paths = np.take_along_axis(paths, real.argsort(axis=1, kind="stable"), axis=1)  # Padding first.
        longest = int(real.sum(axis=1).max(initial=1))
        return paths[:, -min(longest, self._num_frames or longest) :]

    def _used(self, group: Any, env: str) -> np.ndarray:
        """The same for every split, so that splits which share an environment share it in the cache."""
        ends = [self._ends(group, split).ravel() for split in SPLITS if f"{split}_paths" in group]
        used, count = np.setdiff1d(np.concatenate(ends), [PADDING]), len(group["frames"])
        if len(absent := used[(used < 0) | (used >= count)]):
            raise self._fault(env, f"frame {absent[0]} is on a path, but there are {count} frames")
        return used

    def _fault(self, env: str, problem: str) -> hogwild.InputError:
        return hogwild.InputError(f"{self._path}, environment {env!r}: {problem}. Build the file again.")


def _has_holes(dataset: Any) -> bool:
    if dataset.chunks is None:
        return not dataset.is_virtual and dataset.id.get_storage_size() == 0
    chunks = math.prod(math.ceil(n / side) for n, side in zip(dataset.shape, dataset.chunks, strict=True))
    return bool(dataset.id.get_num_chunks() < chunks)


def _is_readable(dataset: Any, number: int) -> bool:
    try:
        dataset[number]
    except OSError:
        return False
    return True


@dataclass(frozen=True)
class Route:
    """The frames on the way to one question's answer."""

    split: str
    env: str
    id: int
    frames: Sequence[Hashable]
    """Oldest first, by whatever names their source has for them."""


Frames = Iterable[tuple[Hashable, np.ndarray]]
"""Named H x W x 3 images, in any order."""


def write_frames(path: Path, routes: Sequence[Route], frames: Frames, *, generated: bool = False) -> None:
    """Stores each frame once per environment, with a checksum. Only a few are in memory at a time."""
    import h5py

    numbers: dict[str, dict[Hashable, int]] = defaultdict(dict)
    grouped: dict[tuple[str, str], list[Route]] = defaultdict(list)
    places: dict[Hashable, list[tuple[str, int]]] = defaultdict(list)
    for route in routes:
        grouped[route.env, route.split].append(route)
        for frame in route.frames:
            if frame not in numbers[route.env]:
                numbers[route.env][frame] = len(numbers[route.env])
                places[frame].append((route.env, numbers[route.env][frame]))

    with h5py.File(path, "w", locking=False) as file:
        file.attrs.update(format=FORMAT, generated=generated)
        for (env, split), members in grouped.items():
            paths = np.full((len(members), max(len(route.frames) for route in members)), PADDING, np.int32)
            for row, route in zip(paths, members, strict=True):
                row[len(row) - len(route.frames) :] = [numbers[env][frame] for frame in route.frames]
            group = file.require_group(group_name(env))
            group[f"{split}_idx"] = np.array([route.id for route in members], np.int64)
            group[f"{split}_paths"] = paths
        placed = ((*place, pixels) for name, pixels in frames for place in places.pop(name, []))
        for env, start, block in _in_blocks(placed):
            shape = block.shape[1:]
            dataset = file[group_name(env)].require_dataset(
                "frames", (len(numbers[env]), *shape), np.uint8, chunks=(1, *shape), fletcher32=True
            )
            dataset[start : start + len(block)] = block
    for frame, [(env, _), *_] in places.items():
        raise hogwild.InputError(
            f"The frame {frame} of environment {env!r} is missing ({len(places):,} are in all). Add it."
        )


def _in_blocks(placed: Iterable[tuple[str, int, np.ndarray]]) -> Iterator[tuple[str, int, np.ndarray]]:
    """Joins frames that follow each other in an environment, since each write has a fixed cost."""
    block: list[np.ndarray] = []
    block_env, start = "", 0
    for env, number, pixels in placed:
        if block and ((env, number) != (block_env, start + len(block)) or len(block) == _FRAMES_PER_WRITE):
            yield block_env, start, np.stack(block)
            block = []
        if not block:
            block_env, start = env, number
        block.append(pixels)
    if block:
        yield block_env, start, np.stack(block)
