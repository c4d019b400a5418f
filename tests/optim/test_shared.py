"""The Shared* optimisers and ensure_shared_grads, without spawn."""

import copy
import inspect

import pytest
import torch
from torch import nn

import hogwild
from hogwild import InputError, RunFailed, optim

NAMES = ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def steps(model, optimizer, count, seed=0):
    for inputs in torch.randn(count, 8, 3, generator=torch.Generator().manual_seed(seed)):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("name", NAMES)
def test_torchs_defaults_results_and_state_dicts(name):
    theirs, ours = getattr(torch.optim, name), getattr(optim, f"Shared{name}")
    expected = inspect.signature(theirs).parameters
    for key, parameter in inspect.signature(ours).parameters.items():
        assert key in ("options", "staleness") or parameter.default == expected[key].default
    model = nn.Linear(3, 2)
    stock = theirs(model.parameters())
    steps(model, stock, 3)
    twin = copy.deepcopy(model)
    shared = ours(twin.parameters()).share_memory()
    shared.load_state_dict(stock.state_dict())
    assert all(tensor.is_shared() for state in shared.state.values() for tensor in state.values())
    steps(model, stock, 3, seed=1)
    steps(twin, shared, 3, seed=1)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_a_gradient_in_another_memory_order():
    parameter = nn.Parameter(torch.zeros(2, 3))
    parameter.grad = torch.arange(6.0).reshape(3, 2).t()
    optim.SharedSGD([parameter], lr=1).step()
    assert torch.equal(parameter, -parameter.grad)


def test_the_step_count_passes_float32s_last_integer():
    model = nn.Linear(3, 2)
    optimizer = optim.SharedAdam(model.parameters())
    optimizer.state[model.bias]["step"].fill_(2**24)
    steps(model, optimizer, 1)
    assert optimizer.state[model.bias]["step"] == 2**24 + 1


@pytest.mark.parametrize(
    ("name", "key"), [("Adam", "exp_avg_sq"), ("Adagrad", "sum"), ("RMSprop", "square_avg")]
)
def test_a_lost_write_to_the_second_moment_makes_no_huge_step(name, key):
    parameter = nn.Parameter(torch.zeros(4))
    optimizer = getattr(optim, f"Shared{name}")([parameter], lr=0.01)
    for gradient in (100.0, 1e-12):
        optimizer.state[parameter][key].zero_()  # As another rank's older value would leave it.
        parameter.grad = torch.full((4,), gradient)
        optimizer.step()
    assert parameter.abs().max() < 0.2


def test_steps_that_are_not_finite_are_skipped_until_there_are_too_many():
    parameter = nn.Parameter(torch.zeros(2))
    optimizer = optim.SharedAdam([parameter])
    optimizer._max_skipped_steps = 2
    parameter.grad = torch.tensor([1.0, torch.nan])
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    with pytest.raises(RunFailed, match="2 steps in a row"):
        optimizer.step()
    assert not parameter.any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("zeroed", ["shared", "replica", "both", "neither"])
def test_each_gradient_is_applied_once_whichever_side_is_zeroed(zeroed, device):
    shared = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(shared.weight)
    replica, optimizer, seen = copy.deepcopy(shared).to(device), torch.optim.SGD(shared.parameters(), 1), []
    for gradient in (1.0, 2.0, 3.0, 4.0):
        if zeroed in ("shared", "both"):
            optimizer.zero_grad()
        if zeroed in ("replica", "both"):
            replica.zero_grad(set_to_none=False)
        replica(torch.tensor([gradient], device=device)).backward()
        hogwild.ensure_shared_grads(replica, shared)
        optimizer.step()
        seen.append(shared.weight.item())
    assert seen == [-1, -3, -6, -10]


@pytest.mark.parametrize("device", DEVICES)
def test_sparse_gradients_and_finite_buffers_are_handed_over(device):
    shared = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.BatchNorm1d(2))
    replica = copy.deepcopy(shared).to(device)
    replica(torch.tensor([1, 1, 2], device=device))[0].sum().backward()
    expected = replica[0].weight.grad.to_dense().cpu()
    hogwild.ensure_shared_grads(replica, shared)
    assert replica[0].weight.grad is None
    assert torch.equal(shared[0].weight.grad.to_dense(), expected)
    assert shared[1].num_batches_tracked == 1
    mean = shared[1].running_mean.clone()
    assert mean.any()

    replica[1](torch.full((3, 2), torch.nan, device=device))
    hogwild.ensure_shared_grads(replica, shared)
    assert torch.equal(shared[1].running_mean, mean)
    assert torch.equal(replica[1].running_mean.cpu(), mean)


def test_models_that_differ_are_refused():
    with pytest.raises(InputError, match="weight has shape"):
        hogwild.ensure_shared_grads(nn.Linear(2, 2), nn.Linear(3, 2))


def count_down(model, optimizer):
    optimizer.param_groups[0]["lr"] = 0.5
    model.bias.grad = torch.ones(1)
    optimizer.step()


def test_plain_torch_multiprocessing_shares_state_and_rate():
    model = nn.Linear(1, 1).share_memory()
    optimizer, before = optim.SharedAdam(model.parameters()), model.bias.item()
    process = torch.multiprocessing.get_context("fork").Process(target=count_down, args=(model, optimizer))
    process.start()
    process.join(120)
    assert (optimizer.param_groups[0]["lr"], optimizer.state[model.bias]["step"]) == (0.5, 1)
    assert model.bias.item() == pytest.approx(before - 0.5, abs=1e-5)
