"""Tokenised pairs in flat arrays, which all processes share, and the batches that are cut from them."""

import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Self, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from hogwild.workloads.seq2seq.pairs import Pair
from hogwild.workloads.seq2seq.vocabulary import END, MARKERS, PAD, UNK, Vocabulary

Ints = NDArray[np.integer]

# Python's \w leaves out the vowel signs and accents that many scripts write as characters of their own.
_MARKS = "".join(chr(code) for code in range(0x300, 0x2000) if unicodedata.category(chr(code))[0] == "M")
LETTER = rf"(?:[^\W_]|[{_MARKS}])"
TOKENIZERS: dict[str, Callable[[str], list[str]]] = {
    "spaces": str.split,
    "words": re.compile(rf"{LETTER}+(?:[.,'\u2019]{LETTER}+)*|\S").findall,
    "characters": lambda text: list(" ".join(text.split())),
}


@dataclass(frozen=True)
class Sequences:
    """One side of the pairs, as places in the lexicon."""

    tokens: Ints
    starts: Ints
    lengths: Ints

    def select(self, rows: Ints) -> Self:
        return replace(self, starts=self.starts[rows], lengths=self.lengths[rows])

    def cut(self, limit: int | None) -> Self:
        return self if limit is None else replace(self, lengths=np.minimum(self.lengths, limit))

    def counts(self, size: int) -> Ints:
        edges = np.zeros(len(self.tokens) + 1, np.int8)
        filled = self.lengths > 0
        edges[self.starts[filled]] += 1
        edges[(self.starts + self.lengths)[filled]] -= 1
        return np.bincount(self.tokens[edges.cumsum(dtype=np.int8)[:-1] > 0], minlength=size)

    def padded(self, rows: Ints) -> Ints:
        """The rows, each followed by END and then by PAD."""
        lengths = self.lengths[rows, None]
        places = np.arange(lengths.max() + 1)
        tokens = self.tokens.take(self.starts[rows, None] + places, mode="clip")
        return np.where(places < lengths, tokens, np.where(places == lengths, END, PAD))


@dataclass(frozen=True)
class Text:
    """Pairs before any vocabulary. The lexicon has the markers and then every word, as UTF-8."""

    lexicon: NDArray[np.uint8]
    offsets: Ints
    sources: Sequences
    targets: Sequences
    lines: Ints

    @classmethod
    def of(cls, pairs: Iterable[Pair], tokenize: Callable[[str], list[str]]) -> Self:
        places: dict[str, int] = defaultdict(count(MARKERS).__next__)
        sides, lines = [(array("i", [PAD]), array("q")) for _ in range(2)], array("q")
        for line, *texts in pairs:
            lines.append(line)
            for (tokens, lengths), text in zip(sides, texts, strict=True):
                words = tokenize(unicodedata.normalize("NFC", text))  # macOS stores accents apart.
                tokens.extend(map(places.__getitem__, words))
                lengths.append(len(words))
        spelled = [b""] * MARKERS + [word.encode(errors="surrogatepass") for word in places]
        sources, targets = (
            Sequences(np.array(tokens), 1 + np.cumsum(lengths, dtype=np.int64) - lengths, np.array(lengths))
            for tokens, lengths in sides
        )
        lexicon = np.frombuffer(bytearray().join(spelled), np.uint8)
        return cls(lexicon, np.cumsum([0, *map(len, spelled)]), sources, targets, np.array(lines))

    def __len__(self) -> int:
        return len(self.lines)

    def select(self, rows: Ints) -> Self:
        sources, targets = self.sources.select(rows), self.targets.select(rows)
        return replace(self, sources=sources, targets=targets, lines=self.lines[rows])

    def word(self, place: int) -> str:
        return (
            self.lexicon[self.offsets[place] : self.offsets[place + 1]]
            .tobytes()
            .decode(errors="surrogatepass")
        )

    def all_words(self) -> list[str]:
        return [self.word(place) for place in range(MARKERS, len(self.offsets) - 1)]

    def words(self, side: Sequences, row: int) -> list[str]:
        return [self.word(place) for place in side.tokens[side.starts[row] :][: side.lengths[row]]]

    def counts(self, *sides: Sequences) -> dict[str, int]:
        totals = sum(side.counts(len(self.offsets) - 1) for side in sides)
        return dict(zip(self.all_words(), np.asarray(totals)[MARKERS:].tolist(), strict=True))


class Batch(TypedDict):
    source: Tensor
    target: Tensor
    lengths: Ints
    """Of the sources, END included. Not a tensor, so that it stays on the CPU."""
    tokens: int
    """In all targets, END included."""
    text: Text
    rows: Ints


class Corpus(Dataset[Batch]):
    """With `copy`, an unknown source word has the id `target_size` + its first position in that source."""

    def __init__(
        self, text: Text, vocabulary: Vocabulary, max_source: int | None, max_target: int | None, copy: bool
    ) -> None:
        self.text = text
        self.sources, self.targets = text.sources.cut(max_source), text.targets.cut(max_target)
        self.lengths = self.sources.lengths + self.targets.lengths
        words = text.all_words()
        self.source_ids, self.target_ids = _ids(words, vocabulary.source), _ids(words, vocabulary.target)
        self.first_copy = vocabulary.target_size if copy else None

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, row: int) -> Batch:
        return self.__getitems__([row])

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        rows = np.asarray(indices)
        source_words, target_words = self.sources.padded(rows), self.targets.padded(rows)
        source, target = self.source_ids[source_words], self.target_ids[target_words]
        if self.first_copy is not None:
            for ids, words in ((source, source_words), (target, target_words)):
                row, column = np.nonzero(ids == UNK)
                same = source_words[row] == words[row, column, None]
                ids[row, column] = np.where(same.any(1), self.first_copy + same.argmax(1), UNK)
        return Batch(
            source=torch.from_numpy(source),
            target=torch.from_numpy(target),
            lengths=self.sources.lengths[rows] + 1,
            tokens=int(self.targets.lengths[rows].sum()) + len(rows),
            text=self.text,
            rows=rows,
        )


def _ids(words: Sequence[str], known: Sequence[str]) -> Ints:
    """The id for each place in a lexicon."""
    ids = {word: index for index, word in enumerate(known, MARKERS)}
    return np.array([*range(MARKERS), *(ids.get(word, UNK) for word in words)], np.int64)
