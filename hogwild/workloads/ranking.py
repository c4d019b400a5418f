"""Where the true class stands among a model's scores."""

import torch


def rank_of(classes: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """The classes that do not score strictly lower than the true one, itself included.

    So ties and NaN lose, where argmax would credit them with the first class.
    """
    return (~(logits < logits.gather(1, classes[:, None]))).sum(dim=1)
