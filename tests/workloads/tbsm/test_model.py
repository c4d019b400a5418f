"""The model against a plain TBSM, which takes one time step after another and reads a checkpoint's keys."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import hogwild
from hogwild.workloads.tbsm.metrics import auc
from hogwild.workloads.tbsm.products import pairwise_dots
from hogwild.workloads.tbsm.task import Tbsm

ROWS, HISTORY, SAMPLES = [7, 30, 5], 6, 12
VARIANTS = [
    {},
    {"inner": "dot"},
    {"inner": "ind", "heads": 2},
    {"heads": 3, "tsl_seq": True},
    {"mechanism": "mul"},
    {"itself": True},
    {"interaction": "cat"},
    {"normalize": False},
]


@pytest.fixture
def arrays(tmp_path):
    """Users and dense values vary within a sample, which a processed file allows."""
    rng = np.random.default_rng(0)
    content = {
        "X_cat": np.stack([rng.integers(rows, size=(SAMPLES, HISTORY + 1)) for rows in ROWS]),
        "X_int": rng.random((1, SAMPLES, HISTORY + 1)),
        "y": np.arange(SAMPLES) % 2,
    }
    np.savez(tmp_path / "train.npz", **content)
    return content


def task_for(folder, **options):
    return Tbsm(data=folder, rows=ROWS, holdout=0.0, eval_split="train", **options)


def built(folder, **options):
    task = task_for(folder, **options)
    task.prepare()
    return task, task.build_model(), task.train_data().__getitems__(range(SAMPLES))


def checkpoint(heads=1, inner="def", tsl_seq=False, mechanism="mlp", itself=False, interaction="dot", **_):
    joined = 64 if interaction == "cat" else 26 if itself else 22
    layers = {"dlrm.bot_l": [1, 16], "dlrm.top_l": [joined, 15, 15]}
    state = {f"dlrm.emb_l.{at}.weight": torch.randn(rows, 16) / 4 for at, rows in enumerate(ROWS)}
    for head in range(heads):
        events = round(HISTORY * (heads - head) / heads) if tsl_seq else HISTORY
        layers[f"mlps.{head}"] = [30, 60, 1]
        if mechanism == "mlp":
            layers[f"ams.{head}.mlp"] = [events, 15, 15, events]
        if inner != "dot":
            state[f"ams.{head}.A"] = torch.randn(1, 15, 15) / 4
    if heads > 1:
        layers["final_mlp"] = [heads, heads + 4, 1]
    for name, sizes in layers.items():
        for at in range(len(sizes) - 1):
            state[f"{name}.{2 * at}.weight"] = torch.randn(sizes[at + 1], sizes[at]) / math.sqrt(sizes[at])
            state[f"{name}.{2 * at}.bias"] = torch.rand(sizes[at + 1]) / 4
    return state


def reference(state, arrays, heads=1, inner="def", tsl_seq=False, mechanism="mlp", **options):
    def mlp(name, values, last):
        count = sum(key.startswith(f"{name}.") for key in state) // 2
        for at in range(count):
            values = F.linear(values, state[f"{name}.{2 * at}.weight"], state[f"{name}.{2 * at}.bias"])
            values = last(values) if at == count - 1 else values.relu()
        return values

    ids, dense, events = torch.from_numpy(arrays["X_cat"]), torch.from_numpy(arrays["X_int"]).float(), []
    for time in range(HISTORY + 1):
        vectors = [mlp("dlrm.bot_l", dense[:, :, time].T, torch.relu)]
        vectors += [state[f"dlrm.emb_l.{at}.weight"][ids[at, :, time]] for at in range(3)]
        if options.get("interaction") != "cat":
            stacked = torch.stack(vectors, dim=1)
            lower = torch.tril_indices(4, 4, 0 if options.get("itself") else -1)
            vectors = [vectors[0], (stacked @ stacked.mT)[:, lower[0], lower[1]]]
        event = mlp("dlrm.top_l", torch.cat(vectors, dim=1), torch.relu)
        events.append(F.normalize(event, dim=1) if options.get("normalize", True) else event)
    candidate, probabilities = events.pop(), []
    for head in range(heads):
        history = torch.stack(events[-round(HISTORY * (heads - head) / heads) :] if tsl_seq else events, 1)
        matrix = torch.eye(15) if inner == "dot" else state[f"ams.{head}.A"][0]
        weights = torch.einsum(
            "bti,ij,bj->bt", history, matrix.T @ matrix if inner == "def" else matrix, candidate
        )
        weights = mlp(f"ams.{head}.mlp", weights, torch.sigmoid) if mechanism == "mlp" else weights
        context = torch.einsum("bt,bti->bi", weights, history)
        probabilities.append(mlp(f"mlps.{head}", torch.cat([context, candidate], dim=1), torch.sigmoid))
    return (mlp("final_mlp", torch.cat(probabilities, 1), torch.sigmoid) if heads > 1 else probabilities[0])[
        :, 0
    ]


@pytest.mark.parametrize("shared", [False, True], ids=["varying", "one user and positions"])
@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_probabilities_and_gradients_are_those_of_a_loop_over_time(tmp_path, arrays, options, shared):
    if shared:
        arrays["X_cat"][0], arrays["X_int"][:] = arrays["X_cat"][0, :, :1], np.arange(7) / 7
        np.savez(tmp_path / "train.npz", **arrays)
    task, model, batch = built(tmp_path, **options)
    state = {key: tensor.requires_grad_() for key, tensor in checkpoint(**options).items()}
    model.load_state_dict(state)
    expected = reference(state, arrays, **options)
    torch.testing.assert_close(model(*batch[:2]).sigmoid(), expected)
    F.binary_cross_entropy(expected, batch[2]).backward()
    task.step(model, batch)["loss"].backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.is_sparse == name.startswith("dlrm.emb_l")
        torch.testing.assert_close(parameter.grad.to_dense(), state[name].grad, atol=1e-6, rtol=1e-3)


def test_a_checkpoint_in_the_old_format_starts_a_run_that_steps_as_torchs_adagrad(tmp_path, arrays):
    state = checkpoint()
    torch.save({"model_state_dict": state}, tmp_path / "model.pt", _use_new_zipfile_serialization=False)
    settings = {"init": tmp_path / "model.pt", "epochs": 3, "optim": {"eps": 1e-3}}
    result = hogwild.fit(task_for(tmp_path), workers=0, run_dir=tmp_path / "run", **settings)
    sums = {key: torch.zeros_like(tensor.requires_grad_()) for key, tensor in state.items()}
    for _ in range(3):
        loss = F.binary_cross_entropy(reference(state, arrays), torch.from_numpy(arrays["y"]).float())
        for key, grad in zip(state, torch.autograd.grad(loss, list(state.values())), strict=True):
            state[key].data -= 0.05 * grad / (sums[key].add_(grad**2).sqrt() + 1e-3)
    torch.testing.assert_close(hogwild.load_state_dict(result.run_dir), state, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["mha", "rnn"])
def test_a_baseline_is_a_trained_module_that_keeps_samples_apart(tmp_path, arrays, kind):
    task, model, batch = built(tmp_path, model=kind)
    alone = [model(*task.train_data()[at][:2]) for at in range(SAMPLES)]
    torch.testing.assert_close(model(*batch[:2]), torch.cat(alone))
    task.step(model, batch)["loss"].backward()
    assert all(parameter.grad.any() for parameter in model.ams.parameters())
    assert model.mlps[0][0].in_features == {"mha": 135, "rnn": 30}[kind]


def test_an_event_that_is_all_zeros_has_a_finite_gradient(tmp_path, arrays):
    task, model, batch = built(tmp_path)
    model.dlrm.top_l[2].bias.data.fill_(-100)
    task.step(model, batch)["loss"].backward()
    assert all(parameter.grad.to_dense().isfinite().all() for parameter in model.parameters())


def test_autocast_stays_close(tmp_path, arrays):
    task, model, batch = built(tmp_path)
    with torch.autocast("cpu", torch.bfloat16):
        loss = task.step(model, batch)["loss"]
    loss.backward()
    assert loss.item() == pytest.approx(task.step(model, batch)["loss"].item(), abs=0.02)


@pytest.mark.parametrize("width", [1, 16, 37])
def test_the_kernels_agree_with_the_path_of_other_devices_and_pass_nan_on(width):
    pairs = [(i, j) for i in range(4) for j in range(i + 1)]
    vectors = [torch.randn(*shape, width) for shape in [(3, 1), (1, 5), (3, 5), (1, 1)]]
    vectors[2][1, 2, 0], scales, results = math.nan, torch.randn(5, 3, 10).permute(2, 1, 0), []
    for dtype in (torch.float32, torch.float64):
        leaves = [vector.to(dtype, copy=True).requires_grad_() for vector in vectors]
        dots = pairwise_dots(leaves, pairs)
        results.append([dots, *torch.autograd.grad(dots, leaves, scales.to(dtype))])
    torch.testing.assert_close(*results, check_dtype=False, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_auc_counts_every_pair_and_ties_as_half():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=300)
    scores = rng.integers(8, size=300) + labels
    gaps = scores[labels == 1, None] - scores[labels == 0]
    assert auc(scores, labels) == pytest.approx((gaps > 0).mean() + (gaps == 0).mean() / 2, abs=1e-12)
    assert math.isnan(auc(scores, np.ones(300)))


@pytest.mark.parametrize(("logit", "area"), [(0.0, 0.5), (math.nan, math.nan)])
def test_constant_or_nan_logits_earn_nothing(tmp_path, arrays, logit, area):
    task, _, batch = built(tmp_path)
    scores = task.evaluate(lambda ids, dense: torch.full([SAMPLES], logit), [batch])
    assert (scores["accuracy"], scores["auc"]) == pytest.approx((0, area), nan_ok=True)
