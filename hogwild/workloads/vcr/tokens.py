"""Text as token ids: by the words of the training data, or by a pretrained encoder's tokenizer."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

UNK, CLS, SEP = range(3)
MARKERS = 3
_WORD = re.compile(r"\w+|[^\w\s]")


class Tokenizer(Protocol):
    cls: int
    sep: int

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def common_words(texts: Iterable[str], limit: int, min_count: int) -> list[str]:
    counts = Counter(word for text in texts for word in _words(text))
    frequent = [word for word, count in counts.items() if count >= min_count]
    return sorted(frequent, key=lambda word: (-counts[word], word))[:limit]


class Words:
    """Each word outside the vocabulary gets an id of its own, past the others. The model embeds all of
    those as UNK, but can still see that a candidate repeats one from the question."""

    cls, sep = CLS, SEP

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self._ids = {word: MARKERS + at for at, word in enumerate(vocabulary)}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        ids = self._ids
        return [[ids.setdefault(word, MARKERS + len(ids)) for word in _words(text)] for text in texts]
