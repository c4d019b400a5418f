"""Made-up news sentences and their headlines. Names are drawn afresh, so only copying can get them right."""

import random
from collections.abc import Iterator

from hogwild.workloads.seq2seq.pairs import Pair

SIZES = {"train": 4000, "val": 400, "test": 400}
MIN_COUNT = 20
"""Every fixed word is commoner than this, and no name is."""

_OPENINGS = ["", "", "in a surprise move ,", "after long talks ,", "according to {other} ,"]
_EVENTS = [
    ("{first} said it has agreed to buy {second}", "{first} to buy {second}"),
    ("{second} said it will be bought by {first}", "{first} to buy {second}"),
    ("{first} has filed a lawsuit against {second}", "{first} sues {second}"),
    ("{second} is being taken to court by {first}", "{first} sues {second}"),
    ("the board of {first} chose {second} as its chief", "{second} to lead {first}"),
    ("{first} reported that its {figure} went up", "{first} {figure} rise"),
    ("{first} reported that its {figure} went down", "{first} {figure} fall"),
    ("{first} will close its factory near {second}", "{first} shuts {second} plant"),
]
_ENDINGS = [".", "on monday .", "on friday .", "this year .", ", {other} told reporters ."]
_FIGURES = ["profits", "sales", "costs", "exports"]


def _name(draw: random.Random) -> str:
    return "".join(draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(4))


def generate(split: str, seed: int = 0) -> Iterator[Pair]:
    draw = random.Random(f"{split}{seed or ''}")
    for line in range(1, SIZES[split] + 1):
        event, headline = draw.choice(_EVENTS)
        sentence = f"{draw.choice(_OPENINGS)} {event} {draw.choice(_ENDINGS)}"
        words = {role: _name(draw) for role in ("first", "second", "other")} | {
            "figure": draw.choice(_FIGURES)
        }
        yield Pair(line, sentence.format(**words), headline.format(**words))
