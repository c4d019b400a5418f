"""The remedy for staleness: its arithmetic, where it keeps out, and what a run records of it."""

import json
import math
from collections import deque
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn

import hogwild
from hogwild import InputError, optim
from hogwild.optim import rules, staleness
from hogwild.optim.state import Group, allocate_state
from hogwild.optim.updater import Updater
from hogwild.shared.slot import Slot
from tests.launching import assert_same_weights
from tests.tasks import Line

WITH_MOMENTUM = [
    ("sgd", {"momentum": 0.9}),
    ("sgd", {"momentum": 0.5, "dampening": 0.3}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("adam", {}),
    ("adam", {"betas": (0.0, 0.999), "amsgrad": True}),
    ("rmsprop", {"momentum": 0.9}),
]


class Weight:
    """One number under an optimiser."""

    def __init__(self, rule, arguments, lr=1.0, start=0.0):
        self.tensor = torch.full((1, 1), start)
        group = Group(rule, rules.complete(rule, {"lr": lr} | arguments))
        allocate_state(group, {"w": self.tensor})
        self.updater = Updater([group], {"w": self.tensor})

    def step(self, grad, spread=staleness.UNCHANGED, *, sparse=False):
        grad = torch.full((1, 1), grad)
        self.tensor.grad = grad.to_sparse(1) if sparse else grad
        self.updater.measure({})
        return self.updater.apply(1.0, 1.0, spread)

    @property
    def value(self):
        return self.tensor.item()


def test_a_spread_adam_step_follows_the_formula():
    weight, expected, first, second = Weight("adam", {}, lr=0.1), 0.0, 0.0, 0.0
    for step, (grad, own) in enumerate([(1.0, 0), (-2.0, 15), (0.5, 3)], 1):
        assert weight.step(grad, staleness.spread(own, 3.0))
        at_once = 0.5 * (2 / 3) / math.sqrt(1 + own)
        first += (grad - first) / (10 + 20 * 2)
        second += (grad**2 - second) * 0.001
        direction = at_once * grad + (1 - at_once) * first / (1 - 0.9**step)
        expected -= 0.1 * direction / math.sqrt(second / (1 - 0.999**step))
        assert weight.value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("rule", "arguments"), WITH_MOMENTUM)
def test_a_steady_gradient_moves_the_weights_as_fast_as_ever(rule, arguments):
    speeds = []
    for spread in (staleness.UNCHANGED, staleness.spread(2, 2.0)):
        weight = Weight(rule, arguments)
        for _ in range(600):
            before = weight.value
            weight.step(1.0, spread)
        speeds.append(weight.value - before)
    assert speeds[1] == pytest.approx(speeds[0], rel=0.01)


def test_it_settles_where_late_gradients_make_the_weights_swing():
    def distance(spread):
        weight, read = Weight("sgd", {"momentum": 0.9}, lr=0.03, start=1.0), deque([1.0] * 8, 8)
        for _ in range(1200):
            weight.step(read[0], spread)
            read.append(weight.value)
        return max(map(abs, read))

    assert distance(staleness.UNCHANGED) > 100
    assert distance(staleness.spread(7, 7.0)) < 0.01


def test_two_ranks_keep_their_optimisers_rule():
    assert staleness.spread(5, 1.0) == staleness.UNCHANGED != staleness.spread(5, 1.1)


def test_sgds_rate_rises_while_its_long_momentum_fills():
    weight, speeds = Weight("sgd", {"momentum": 0.5, "dampening": 0.5}), []
    for _ in range(100):
        before = weight.value
        weight.step(1.0, staleness.Spread(at_once=1.0, extra_steps=20))
        speeds.append(before - weight.value)
    assert [speeds[step - 1] for step in (20, 40, 80, 100)] == pytest.approx([0.25, 0.5, 1, 1], rel=1e-4)


@pytest.mark.parametrize("beta2", [0.9, 0.98, 0.999])
def test_a_rare_gradient_does_not_outlive_adams_divisor(beta2):
    moved = []
    for spread in (staleness.UNCHANGED, staleness.spread(100, 100.0)):
        weight = Weight("adam", {"betas": (0.9, beta2)})
        for grad in [0.0] * 50 + [1.0] + [0.0] * 500:
            weight.step(grad, spread)
        moved.append(-weight.value)
    assert 0 < moved[1] < 2.5 * moved[0]


@pytest.mark.parametrize(
    ("rule", "sparse"), [("adam", True), ("sgd", False), ("adagrad", False), ("rmsprop", False)]
)
def test_rows_and_rules_without_momentum_are_left_alone(rule, sparse):
    plain, stale = Weight(rule, {}), Weight(rule, {})
    for grad in (1.0, -3.0):
        plain.step(grad, sparse=sparse)
        assert not stale.step(grad, staleness.spread(7, 7.0), sparse=sparse)
    assert stale.value == plain.value != 0


def test_the_gauge_shrugs_off_a_stalled_rank_and_returns_to_zero():
    gauge = staleness.Gauge(np.zeros(2))
    assert [gauge.add(own) for own in (0, 2, 4)] == [0, 1, 2]
    for _ in range(1000):
        gauge.add(7)
    assert 7 < gauge.add(1_000_000) < 9
    for _ in range(1000):
        gauge.add(0)
    assert staleness.spread(0, gauge.usual) == staleness.UNCHANGED


def train(folder, **settings):
    result = hogwild.fit(Line(), run_dir=folder, **{"workers": 0, "epochs": 1} | settings)
    return result, hogwild.load_state_dict(folder)


@pytest.mark.parametrize("local_steps", [1, 3])
def test_one_rank_is_unchanged_bit_for_bit(tmp_path, local_steps):
    result, weights = train(tmp_path / "auto", sync={"local_steps": local_steps})
    _, plain = train(tmp_path / "off", sync={"local_steps": local_steps, "staleness": "off"})
    assert_same_weights(weights, plain)
    assert result.staleness_remedy is None


@pytest.fixture
def three_steps_late(monkeypatch):
    """Makes the only rank find, at each step, that three others got in before it."""
    enter = Slot.enter
    monkeypatch.setattr(Slot, "enter", lambda slot: enter(slot) + 3)


@pytest.mark.usefixtures("three_steps_late")
def test_off_ignores_staleness(tmp_path):
    off, plain = train(tmp_path / "off", sync={"staleness": "off"})
    auto, weights = train(tmp_path / "auto")
    assert (off.staleness["mean"], off.staleness_remedy) == (3, None)
    assert auto.staleness_remedy == pytest.approx({"steps": 13, "at_once": 1 / 6, "extra_steps": 40})
    assert not torch.equal(weights["0.weight"], plain["0.weight"])


@pytest.mark.usefixtures("three_steps_late")
def test_local_steps_push_their_share_of_the_change(tmp_path):
    def first_push(name, mode, lr):
        sync = {"local_steps": 4, "staleness": mode}
        result, weights = train(tmp_path / name, max_steps=1, lr=lr, sync=sync)
        return result, weights["0.weight"]

    (_, start), (_, whole) = first_push("still", "off", 0.0), first_push("off", "off", 0.01)
    result, share = first_push("auto", "auto", 0.01)
    assert not torch.equal(whole, start)
    torch.testing.assert_close(share - start, (whole - start) / 4, rtol=0, atol=1e-6)
    assert result.staleness_remedy == {"steps": 1, "at_once": 0.25, "extra_steps": 0}


def test_real_ranks_record_it_and_a_resume_keeps_the_record(tmp_path):
    task = Line(pause_s=0.02)
    first = hogwild.fit(task, run_dir=tmp_path, workers=4, epochs=10)
    record = json.loads((tmp_path / "summary.json").read_text())["staleness_remedy"]
    assert 0 < record["steps"] <= first.steps
    assert 0 < record["at_once"] < 0.5
    assert 0 < record["extra_steps"] <= 20 * first.staleness["max"]

    alone = hogwild.fit(task, run_dir=tmp_path, workers=0, max_steps=first.steps + 3, resume=True)
    assert alone.steps == first.steps + 3
    assert alone.staleness_remedy == pytest.approx(record)


def take_turns(rank, model, optimizer):
    """Four ranks' worth of steps: a twin shares all that another process's copy would."""
    twins = [ForkingPickler.loads(ForkingPickler.dumps(optimizer)) for _ in range(3)]
    for each in [optimizer, *twins] * 2:
        for parameter in each.param_groups[0]["params"]:
            parameter.grad = torch.ones_like(parameter)
        each.step()


def test_shared_optimisers_use_it_only_when_asked(tmp_path):
    def run(name, **asked):
        torch.manual_seed(0)
        model = nn.Linear(1, 1)
        optimizer = optim.SharedAdamW(model.parameters(), **asked)
        result = hogwild.spawn(take_turns, (model, optimizer), workers=0, run_dir=tmp_path / name)
        return result.staleness_remedy, model.bias.item()

    (unasked, plain), (asked, bias) = run("default"), run("auto", staleness="auto")
    assert unasked is None
    assert asked["steps"] == 5  # The mean staleness passes 1 at the fourth of eight.
    assert bias != plain


def test_a_shared_optimiser_in_one_process_is_unchanged():
    weights = [nn.Parameter(torch.zeros(3)) for _ in range(2)]
    for weight, mode in zip(weights, ("auto", "off"), strict=True):
        optimizer = optim.SharedSGD([weight], momentum=0.9, staleness=mode)
        for step in range(5):
            weight.grad = torch.arange(3.0) - step
            optimizer.step()
    assert torch.equal(*weights)


def test_a_request_that_cannot_be_met_is_refused(tmp_path):
    weights = [nn.Parameter(torch.zeros(1))]
    with pytest.raises(InputError, match="SharedRMSprop has none"):
        optim.SharedRMSprop(weights, staleness="auto")
    with pytest.raises(InputError, match="should be 'auto' or 'off'"):
        optim.SharedAdam(weights, staleness=True)
    with pytest.raises(InputError, match="should be 'auto' or 'off'"):
        train(tmp_path, sync={"staleness": "on"})
