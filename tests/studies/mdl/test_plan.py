import pytest

from hogwild import InputError
from hogwild.studies.mdl.plan import Mdl, Plan, Training, block_sizes


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ((3, 1, None, False), [1, 1, 1]),
        ((11, 4, 3, False), [4, 3, 3, 1]),
        ((40, 4, None, True), [4, 4, 8, 16, 8]),
        ((8, 0, None, True), [0, 1, 2, 4, 1]),
        ((10, 4, 2, True), [4, 2, 4]),
    ],
)
def test_block_sizes(arguments, sizes):
    assert block_sizes(*arguments) == sizes


@pytest.mark.parametrize("shuffle", [True, False])
def test_each_held_out_example_is_scored_once_by_a_model_that_saw_just_the_blocks_before(shuffle):
    plan, orders = Plan([3, 4, 4, 2], range(2), ("",), shuffle, agreement_only=False), []
    for seed in plan.seeds:
        sent = [0, 1, 2]
        for block in (1, 2, 3):
            seen, scored = plan.examples(Training(seed, block, ("",)))
            assert seen.tolist() == sent
            sent += scored.tolist()
        assert sorted(sent) == list(range(13))
        orders.append(sent)
    assert orders[0] != orders[1] if shuffle else orders == [list(range(13))] * 2


def test_rules_share_their_first_training():
    names = [training.name for training in Plan([1, 1, 1], range(1), ("a", "b"), True, False).trainings()]
    assert names == ["seed0-block2-a", "seed0-block2-b", "seed0-block1"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"seed": 2}, "'mdl.seed'. Did you mean 'seeds'"),
        ({"given": -1}, "mdl.given = -1 should be"),
        (3, "a table"),
    ],
)
def test_a_bad_setting_is_named(values, message):
    with pytest.raises(InputError, match=message):
        Mdl.of(values)
