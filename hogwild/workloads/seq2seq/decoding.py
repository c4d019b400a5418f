"""Beam search over a whole batch. A beam of one is greedy decoding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hogwild.workloads.seq2seq.learners.base import Learner, Tensors
from hogwild.workloads.seq2seq.vocabulary import END, PAD, START


@dataclass(frozen=True)
class Output:
    ids: list[int]
    """Without END."""
    log_prob: float
    ended: bool
    """False if the length limit cut it short."""


def _rows(tensors: Tensors, index: Tensor) -> Tensors:
    return tuple(tensor.index_select(0, index) for tensor in tensors)


@torch.no_grad()
def search(
    model: Learner, source: Tensor, lengths: list[int], *, beam: int, max_length: int, length_penalty: float
) -> list[Output]:
    """For each source, the best output found of at most `max_length` words.

    Outputs are ranked by log-probability / (words + 1) ** length_penalty. A source is done once no open
    hypothesis ranks above its best ended one. Counting ended ones instead would let a few improbable early
    ends stop a confident learner halfway through its answer.
    """
    device, count = source.device, len(source)
    slots = torch.arange(beam, device=device)
    active = torch.arange(count, device=device)
    memory, state = (_rows(part, active.repeat_interleave(beam)) for part in model.encode(source, lengths))
    paths = source.new_full((count * beam, 1), START)
    totals = torch.zeros(count, beam, device=device).masked_fill(slots > 0, -torch.inf)
    best = torch.full((count,), -torch.inf, device=device)
    outputs = [Output([], -torch.inf, ended=False)] * count  # What is left if the model gives only NaN.

    for words in range(max_length + 1):
        log_probs, state = model.advance(paths[:, -1], memory, state)
        log_probs = log_probs.nan_to_num(-torch.inf, neginf=-torch.inf)
        log_probs[:, [PAD, START]] = -torch.inf
        ids, scale = log_probs.shape[1], (words + 1) ** length_penalty
        first = beam * torch.arange(len(active), device=device)[:, None]
        # At most `beam` of the candidates end, so twice as many always refill the beam.
        top, choice = (totals.view(-1, 1) + log_probs).view(len(active), -1).topk(2 * beam)
        parents, tokens = first + choice // ids, choice % ids

        ended, place = top.masked_fill(tokens != END, -torch.inf)[:, :beam].max(1)
        better = ended / scale > best
        best = torch.where(better, ended / scale, best)
        finished = paths[parents.gather(1, place[:, None])[better, 0], 1:]
        for row, path, total in zip(
            *(x.tolist() for x in (active[better], finished, ended[better])), strict=True
        ):
            outputs[row] = Output(path, total, ended=True)
        if words == max_length:
            break

        totals, place = top.masked_fill(tokens == END, -torch.inf).topk(beam)
        going = (totals[:, 0] / scale > best).nonzero()[:, 0]
        if not len(going):
            return outputs
        parents, tokens = (x.gather(1, place)[going].flatten() for x in (parents, tokens))
        paths, state = torch.cat([paths[parents], tokens[:, None]], 1), _rows(state, parents)
        if len(going) < len(active):
            memory = _rows(memory, (first[going] + slots).flatten())
            active, totals, best = active[going], totals[going], best[going]

    cut = best == -torch.inf
    leading = paths[::beam, 1:]
    for row, path, total in zip(*(x[cut].tolist() for x in (active, leading, totals[:, 0])), strict=True):
        outputs[row] = Output(path, total, ended=False)
    return outputs
