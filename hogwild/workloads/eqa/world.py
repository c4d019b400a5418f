"""The generated world that stands in when no data is given.

A house is a row of rooms, each with coloured objects along its back wall. For each question the camera
walks along the row, or through the door, and up to the object. Everything is drawn afresh for each
house, so the text of a question says nothing about its answer in a house that was not trained on.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import hogwild
from hogwild.workloads.eqa.build import Question, write_folder

VERSION = 1
"""Raise it with any change to what is drawn or asked, so that older copies are not used."""
SIDE = 16
ROOMS_PER_HOUSE = 4
OBJECTS_PER_ROOM = 2

COLOURS = {
    "red": (225, 30, 30),
    "orange": (250, 140, 10),
    "yellow": (245, 235, 30),
    "green": (25, 185, 45),
    "blue": (30, 60, 235),
    "purple": (170, 40, 205),
    "white": (250, 250, 250),
    "black": (12, 12, 12),
}
WALLS_AND_FLOORS = {
    "bathroom": ((130, 185, 195), (165, 175, 185)),
    "bedroom": ((190, 145, 160), (115, 85, 110)),
    "garage": ((120, 120, 120), (75, 75, 80)),
    "kitchen": ((195, 185, 135), (150, 95, 70)),
    "living_room": ((140, 170, 125), (125, 100, 60)),
    "office": ((125, 135, 175), (70, 100, 100)),
}
SPRITES = {
    "bed": "#..... #..... ###... ###### ###### #....#",
    "chair": ".#.... .#.... .#.... .####. .#..#. .#..#.",
    "fridge": ".####. .####. .####. .####. .####. .####.",
    "lamp": "..##.. .####. ###### ..##.. ..##.. .####.",
    "plant": "#.##.# .####. #.##.# ..##.. .####. ..##..",
    "shelf": "###### #....# ###### #....# ###### #....#",
    "sofa": "...... ...... .####. ###### ###### ######",
    "table": "...... ###### ###### #....# #....# #....#",
}
_MASKS = {
    kind: np.pad([[cell == "#" for cell in row] for row in sprite.split()], 1)
    for kind, sprite in SPRITES.items()
}
_ROOM_WIDTH = 6.0
_SPACING = 1.3


@dataclass(frozen=True)
class Thing:
    kind: str
    colour: str
    room: int
    x: float


class House:
    def __init__(self, name: str, rng: np.random.Generator) -> None:
        self.name, self._rng = name, rng
        self.rooms = rng.choice(list(WALLS_AND_FLOORS), ROOMS_PER_HOUSE, replace=False).tolist()
        paint = np.array([WALLS_AND_FLOORS[room] for room in self.rooms])
        self._paint = paint + rng.normal(0, 6, paint.shape)
        # As in EQA, each kind of object occurs once in a house, so that no question is ambiguous.
        kinds = rng.choice(list(SPRITES), ROOMS_PER_HOUSE * OBJECTS_PER_ROOM, replace=False).tolist()
        self.things = []
        for number, kind in enumerate(kinds):
            room, place = divmod(number, OBJECTS_PER_ROOM)
            x = (room + 0.5) * _ROOM_WIDTH + (place - 0.5) * _SPACING
            self.things.append(Thing(kind, str(rng.choice(list(COLOURS))), room, x))

    def ask(self) -> Iterator[tuple[Thing, str, str]]:
        """Each object, with a question about it and the answer."""
        for number, thing in enumerate(self.things):
            room = self.rooms[thing.room]
            in_room = f"in the {room.replace('_', ' ')}"
            yield thing, f"what room is the {thing.kind} located in?", room
            where = f" {in_room}" if self._rng.random() < 0.5 else ""
            yield thing, f"what color is the {thing.kind}{where}?", thing.colour
            if self._rng.random() < 0.5:
                yield thing, f"what is next to the {thing.kind} {in_room}?", self.things[number ^ 1].kind

    def walk(self, thing: Thing) -> np.ndarray:
        """The views along a path of 3 to 5 poses that ends in front of the object."""
        poses = int(self._rng.integers(3, 6))
        to_go = np.arange(poses)[::-1] / 4
        start = np.clip(thing.x + self._rng.uniform(-6, 6), 0, ROOMS_PER_HOUSE * _ROOM_WIDTH)
        x = thing.x + (start - thing.x) * to_go**2 + self._rng.normal(0, 0.05, poses)
        view_width = self._rng.uniform(1.5, 1.9) + 4 * to_go
        return self._draw(x, view_width)

    def _draw(self, camera_x: np.ndarray, view_width: np.ndarray) -> np.ndarray:
        across = (np.arange(SIDE) + 0.5) / SIDE - 0.5
        x = camera_x[:, None, None] + view_width[:, None, None] * across
        y = 0.5 - view_width[:, None, None] * across[:, None]  # The height above the floor.
        room = np.clip(x // _ROOM_WIDTH, 0, ROOMS_PER_HOUSE - 1).astype(int)
        views = self._paint[room, (y < 0.15).astype(int)]
        rows = np.clip((1 - y) * 6 + 1, 0, 7).astype(int)
        for thing in self.things:
            if np.abs(x - thing.x).min() < 0.5:
                columns = np.clip((x - thing.x + 0.5) * 6 + 1, 0, 7).astype(int)
                views[_MASKS[thing.kind][rows, columns]] = COLOURS[thing.colour]
        light = self._rng.uniform(0.9, 1.05, (len(views), 1, 1, 1))
        return (views * light + self._rng.integers(-8, 9, views.shape, np.int8)).clip(0, 255).astype(np.uint8)


def generate(houses: int, seed: int) -> tuple[list[Question], dict[tuple[str, int, int], np.ndarray]]:
    """Questions and frames. A tenth of the houses are for validation, and another tenth for testing."""
    questions: list[Question] = []
    frames: dict[tuple[str, int, int], np.ndarray] = {}
    held = max(1, houses // 10)
    for number in range(houses):
        house = House(f"generated-{number:04d}", np.random.default_rng([seed, number]))
        split = "val" if number < held else "test" if number < 2 * held else "train"
        paths: dict[Thing, list[tuple[str, int, int]]] = {}
        for thing, text, answer in house.ask():
            if thing not in paths:
                views = {(house.name, len(paths), pose): view for pose, view in enumerate(house.walk(thing))}
                paths[thing] = list(views)
                frames |= views
            questions.append(Question(split, house.name, len(questions), paths[thing], text, answer))
    return questions, frames


def cached_folder(houses: int, seed: int) -> Path:
    """The world's folder, built on first use. It outlives the run, since `hogwild eval` reads it again."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = root / "hogwild" / f"generated-eqa-v{VERSION}-houses{houses}-seed{seed}"
    if not (folder / "frames.h5").exists():
        questions, frames = generate(houses, seed)
        try:
            write_folder(folder, questions, frames.items(), generated=True)
        except hogwild.InputError as error:
            if not (folder / "frames.h5").exists():  # Otherwise another launch has just built the same.
                raise hogwild.InputError(
                    f"{error} XDG_CACHE_HOME says where the generated world goes."
                ) from None
    return folder
