"""Exact match and ROUGE between outputs and their references."""

import re
from collections.abc import Sequence
from statistics import fmean

from hogwild.workloads.seq2seq.corpus import LETTER
from hogwild.workloads.unspaced import UNSPACED

ROUGE = ("rouge1", "rouge2", "rougeL")
_WORD = re.compile(f"{LETTER}+")


class _Words:
    """On ASCII this is rouge-score's own tokeniser, which would drop every other letter and so score 0."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(UNSPACED.sub(r" \g<0> ", text.lower()))


def compare(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Means over the pairs, from 0 to 1. ROUGE is the F-measure, without stemming."""
    from rouge_score.rouge_scorer import RougeScorer  # It imports nltk, which no rank needs.

    scorer = RougeScorer(list(ROUGE), tokenizer=_Words())
    pairs = list(zip(references, outputs, strict=True))
    scores = [scorer.score(reference, output) for reference, output in pairs]
    rouge = {name: fmean(score[name].fmeasure for score in scores) for name in ROUGE}
    return {"exact_match": fmean(reference == output for reference, output in pairs)} | rouge
