"""The exact area under the ROC curve."""

import math

import numpy as np


def auc(scores: np.ndarray, labels: np.ndarray) -> float:
    """The chance that a positive scores above a negative, where a tie counts half.

    NaN if any score is, or if there is only one class, so that no such model can become the best.
    """
    positives, negatives = np.sort(scores[labels == 1]), np.sort(scores[labels == 0])
    if not len(positives) or not len(negatives) or np.isnan(scores).any():
        return math.nan
    twice_below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return int(twice_below.sum()) / (2 * len(positives) * len(negatives))
