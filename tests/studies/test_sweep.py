import statistics

import pytest

from hogwild import InputError
from hogwild.studies.sweep import Outcome, covering, expand, parse_space, rank


def trials(*assignments, draws=None, seed=0):
    return expand(parse_space(assignments), draws, seed, limit=1000)


def test_a_grid_has_every_combination_with_values_typed_as_by_set():
    assert trials("lr=1e-3, 0.5", "optimizer=adam,sgd") == [
        {"lr": lr, "optimizer": optimizer} for lr in (0.001, 0.5) for optimizer in ("adam", "sgd")
    ]
    assert parse_space(["a=[1,2],[3]", "b=true,none,2", 'c="x,y","log:1:2"']) == {
        "a": [[1, 2], [3]],
        "b": [True, "none", 2],
        "c": ["x,y", "log:1:2"],
    }


def test_a_random_search_is_seeded_distinct_and_within_its_ranges():
    space = ("lr=log:1e-6:1e-2", "task.p=uniform:0.99990:0.99999", "task.n=int:1:3")
    drawn = trials(*space, draws=400)
    assert drawn == trials(*space, draws=400) != trials(*space, draws=400, seed=1)
    assert 5e-5 < statistics.median(trial["lr"] for trial in drawn) < 2e-4
    assert all(0.9999 <= trial["task.p"] <= 0.99999 for trial in drawn)
    assert len({trial["task.p"] for trial in drawn}) > 350
    assert {trial["task.n"] for trial in drawn} == {1, 2, 3}
    assert sorted(trial["a"] for trial in trials("a=1,2,3", draws=3)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("assignments", "draws", "message"),
    [
        (["lr"], None, "not key=values"),
        (["lr=1,,2"], None, "not a list of values"),
        (["a=[1,2],[3"], None, "not a list of values"),
        (["lr=1,1"], None, "a value twice"),
        (["lr=nan,1"], None, "inf or nan"),
        (["lr=1", "lr=2"], None, "varied twice"),
        (["seed=1,2"], None, "--seeds"),
        (["lr=log:0:1"], 2, "not a range"),
        (["lr=uniform:2:1"], 2, "not a range"),
        (["n=int:1.5:3"], 2, "not a range"),
        (["lr=log:1e-4:1"], None, "--random"),
        (["a=1,2"], 3, "only 2 different"),
        ([f"key{n}=1,2,3,4" for n in range(30)], None, "at most 1,000"),
    ],
)
def test_a_bad_search_is_explained(assignments, draws, message):
    with pytest.raises(InputError, match=message):
        trials(*assignments, draws=draws)


def test_a_few_checked_trials_cover_every_value_and_extreme():
    space = parse_space(["a=1,2,3,4", "b=x,y,z", "c=uniform:0:1"])
    drawn = expand(space, 200, 0, 1000)
    chosen = covering(drawn, space)
    assert len(chosen) <= 6
    assert ({trial["a"] for trial in chosen}, {trial["b"] for trial in chosen}) == ({1, 2, 3, 4}, set("xyz"))
    assert {min(t["c"] for t in drawn), max(t["c"] for t in drawn)} <= {trial["c"] for trial in chosen}


@pytest.mark.parametrize(("mode", "order"), [("min", "steady wide worse"), ("max", "worse steady wide")])
def test_ranking_is_by_mean_then_spread_and_a_lucky_seed_ranks_nothing(mode, order):
    scores = {
        "wide": [1, 3],
        "worse": [5, 5],
        "steady": [2, 2],
        "lucky": [0, "failed"],
        "unscored": [1, None],
    }
    outcomes = [
        Outcome(0, {"trial": name}, *(("failed", 0.0) if score == "failed" else ("finished", score)))
        for name, seeds in scores.items()
        for score in seeds
    ]
    result = rank(outcomes, mode)
    ranked = {row["varied"]["trial"]: (row["mean"], row["std"]) for row in result["ranked"]}
    assert list(ranked) == order.split()
    assert ranked["wide"] == (2, pytest.approx(2**0.5))
    assert [row["varied"]["trial"] for row in result["unfinished"]] == ["lucky", "unscored"]
