import itertools
import math

import pytest
import torch
from torch import nn

from hogwild.workloads.seq2seq.decoding import search
from hogwild.workloads.seq2seq.learners import LEARNERS
from hogwild.workloads.seq2seq.vocabulary import END, PAD, START, UNK

A, B, SIZE = 4, 5, 6
SOURCE = torch.tensor([[A, B, B, END], [B, END, PAD, PAD], [A, A, END, PAD], [B, A, A, END]])
LENGTHS = [4, 2, 3, 4]


class Scripted:
    """Its probabilities are a function of the words so far."""

    def __init__(self, after):
        self.after = after

    def encode(self, source, lengths):
        return (), (source[:, :0],)

    def advance(self, tokens, memory, state):
        paths = torch.cat([state[0], tokens[:, None]], 1)
        rows = [self.after(tuple(path[1:])) for path in paths.tolist()]
        return torch.tensor([[row.get(token, 0.0) for token in range(SIZE)] for row in rows]).log(), (paths,)


def run(after, beam, max_length=10, length_penalty=0.0):
    limits = {"beam": beam, "max_length": max_length, "length_penalty": length_penalty}
    return search(Scripted(after), SOURCE[:1], LENGTHS[:1], **limits)[0]


def sharp(name):
    model = LEARNERS[name](SIZE, SIZE, embed=8, hidden=12).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.7)
    return model


def test_a_beam_finds_what_greedy_misses():
    table = {(): {A: 0.6, B: 0.4}, (A,): {END: 0.5, A: 0.25, B: 0.25}}
    greedy, wide = (run(lambda path: table.get(path, {END: 1.0}), beam) for beam in (1, 2))
    assert (greedy.ids, math.exp(greedy.log_prob)) == ([A], pytest.approx(0.3))
    assert (wide.ids, math.exp(wide.log_prob)) == ([B], pytest.approx(0.4))


def test_improbable_early_ends_do_not_stop_a_confident_answer():
    assert run(lambda path: {A: 0.99, END: 0.01} if len(path) < 8 else {END: 1.0}, beam=2).ids == [A] * 8


def test_the_length_penalty_favours_longer_outputs():
    def after(path):
        return {A: 0.45, END: 0.3, B: 0.25} if not path else {A: 0.8, B: 0.2} if len(path) < 4 else {END: 1.0}

    assert [run(after, 3, length_penalty=penalty).ids for penalty in (0, 1)] == [[], [A] * 4]


@pytest.mark.parametrize("beam", [1, 4, 50])
def test_the_length_limit(beam):
    endless = run(lambda path: {A: 0.5, PAD: 0.3, START: 0.2}, beam, max_length=3)
    assert (endless.ids, endless.ended) == ([A] * 3, False)
    just_fits = run(lambda path: {A: 1.0} if len(path) < 3 else {END: 1.0}, beam, max_length=3)
    assert (just_fits.ids, just_fits.ended) == ([A] * 3, True)


def test_nan_gives_an_empty_output_that_has_not_ended():
    output = run(lambda path: dict.fromkeys(range(SIZE), math.nan), beam=2)
    assert (output.ids, output.ended) == ([], False)


@pytest.mark.parametrize("name", LEARNERS)
def test_a_wide_beam_agrees_with_trying_every_output(name):
    model = sharp(name)
    outputs = search(model, SOURCE, LENGTHS, beam=40, max_length=3, length_penalty=0)
    every = [list(path) for n in range(4) for path in itertools.product([UNK, A, B], repeat=n)]
    targets = torch.tensor([[*path, END] + [PAD] * (3 - len(path)) for path in every])
    for row, output in enumerate(outputs):
        source = SOURCE[row, : LENGTHS[row]].expand(len(every), -1)
        nll = model(source, [LENGTHS[row]] * len(every), targets)
        assert output.ids == every[nll.argmin()]
        assert output.log_prob == pytest.approx(-nll.min().item(), abs=1e-4)


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("name", LEARNERS)
def test_a_batch_decodes_like_its_rows(name, beam):
    model, limits = sharp(name), {"beam": beam, "max_length": 6, "length_penalty": 1.0}
    alone = [search(model, SOURCE[[row], :n], [n], **limits)[0].ids for row, n in enumerate(LENGTHS)]
    assert [output.ids for output in search(model, SOURCE, LENGTHS, **limits)] == alone


def test_rows_that_end_at_different_times_keep_their_own_outputs():
    class Echo(Scripted):
        def encode(self, source, lengths):
            return (source,), (source[:, :0],)

        def advance(self, tokens, memory, state):
            wanted = memory[0][:, state[0].shape[1]]
            paths = torch.cat([state[0], tokens[:, None]], 1)
            return (9.0 * nn.functional.one_hot(wanted, SIZE)).log_softmax(1), (paths,)

    outputs = search(Echo(None), SOURCE, LENGTHS, beam=2, max_length=3, length_penalty=1.0)
    assert [output.ids for output in outputs] == [[A, B, B], [B], [A, A], [B, A, A]]
