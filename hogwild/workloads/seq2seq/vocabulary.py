"""The words that a learner knows, and their ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

PAD, UNK, START, END = range(4)
MARKERS = 4
"""Ids below this are markers. Text that is spelled like one, such as `<pad>`, is an ordinary word."""


def commonest(counts: Mapping[str, int], limit: int, min_count: int) -> list[str]:
    """In alphabetical order, so that data sets with the same words give them the same ids."""
    frequent = [word for word, count in counts.items() if count >= min_count]
    return sorted(sorted(frequent, key=lambda word: (-counts[word], word))[:limit])


@dataclass(frozen=True)
class Vocabulary:
    """Word `i` of a side has the id `MARKERS + i`."""

    source: Sequence[str]
    target: Sequence[str]

    @property
    def source_size(self) -> int:
        return MARKERS + len(self.source)

    @property
    def target_size(self) -> int:
        return MARKERS + len(self.target)

    def spell(self, ids: Sequence[int], source: Sequence[str]) -> list[str]:
        """The words of an output. The id `target_size + i` is a copy of the source's word `i`."""
        words = []
        for token in ids:
            if token >= self.target_size:
                words.append(source[token - self.target_size])
            else:
                words.append(self.target[token - MARKERS] if token >= MARKERS else "<unk>")
        return words
