import re

import numpy as np
import pytest

from hogwild import InputError
from hogwild.workloads.tbsm.task import Tbsm
from hogwild.workloads.tbsm.user_lines import read_user_lines

ROWS = [10, 100, 5]


def user_line(user=3, events=45, label=1):
    """Items count up from 1, and negatives from 80. An item's category is its remainder by 5."""
    items, negatives = [0] * (50 - events) + [*range(1, events + 1)], [*range(80, 100)]
    lists = [items, [item and 110 + item % 5 for item in items], negatives, [110 + n % 5 for n in negatives]]
    fields = [100 + user, events, 110 + events % 5, label, *(",".join(map(str, each)) for each in lists)]
    return "\t".join(map(str, fields)) + "\n"


def read(tmp_path, text, points=None):
    (tmp_path / "a.txt").write_text(text, newline="")
    return read_user_lines(tmp_path / "a.txt", ROWS, 4, points)


def arrays(samples=20, **changes):
    ids = np.arange(3 * samples * 5).reshape(3, samples, 5) % 5
    ids[0] = np.arange(samples)[:, None] // 2
    content = {"X_cat": ids, "X_int": np.zeros((1, samples, 5)), "y": np.arange(samples) % 2} | changes
    return {key: value for key, value in content.items() if value is not None}


def prepared(**options):
    task = Tbsm(**options)
    task.prepare()
    return task


def test_a_test_line_is_its_last_stretch_with_ids_from_zero_in_each_table(tmp_path):
    samples = read(tmp_path, user_line(3, 45, 1) + user_line(9, 3, 0))
    assert samples.ids[:, 0].tolist() == [[3] * 5, [41, 42, 43, 44, 45], [1, 2, 3, 4, 0]]
    assert samples.ids[:, 1].tolist() == [[9] * 5, [0, 0, 1, 2, 3], [0, 0, 1, 2, 3]]
    assert samples.labels.tolist() == [1, 0]


@pytest.mark.parametrize(("events", "positives"), [(11, 1), (21, 3), (31, 6), (45, 10)])
def test_training_stretches_follow_the_history_and_never_reach_the_target(tmp_path, events, positives):
    samples = read(tmp_path, user_line(0, 5) + user_line(3, events, label=0) * 20, points=10)
    users, items, categories = samples.ids
    assert samples.labels.tolist() == [1, 0] * positives * 20
    assert (users == 3).all() and (categories == items % 5).all()
    real = items[samples.labels == 1]
    assert (real[:, :-1] == (real[:, 1:] - 1).clip(0)).all() and real[:, -1].min() > 1 and real.max() < events
    assert items[samples.labels == 0, -1].min() >= 80


def test_text_as_people_save_it_gives_the_same_samples(tmp_path):
    clean = user_line() + user_line(4)
    saved = "\ufeff" + clean.replace("\t", " ").replace("\n", "\r\n\r\n")
    assert np.array_equal(read(tmp_path, saved).ids, read(tmp_path, clean).ids)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("103\t", "", "7 fields"),
        ("103\t", "110\t", r"110 \(user\) is outside the user ids, 100 to 109"),
        (",44,", ",100,", r"100 \(items\) is outside the item ids"),
        (",44,", ",99999999999999999999,", "outside the item ids"),
        (",111,", ",115,", "outside the category ids"),
        (",44,", ",x4,", "'x4', in the items"),
        (",44,", ",-4,", "'-4', in the items"),
        (",44,", ",", "the fields hold"),
        ("\t1\t", "\t2\t", "the label is 2"),
    ],
)
def test_a_bad_line_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=rf"a\.txt, line 3: .*{message}"):
        read(tmp_path, user_line() + "\n" + user_line().replace(old, new, 1))


def test_a_folder_of_text_holds_out_whole_users_and_scores_its_test_file(tmp_path):
    (tmp_path / "taobao_train.txt").write_text("".join(map(user_line, range(10))))
    (tmp_path / "taobao_test.txt").write_text(user_line() * 3)
    task = prepared(data=tmp_path, rows=ROWS, holdout=0.2)
    train, val = (data.__getitems__(range(len(data)))[0][0] for data in (task.train_data(), task.val_data()))
    assert (len(train), len(val)) == (160, 40)
    assert not np.isin(val, train).any()
    assert len(prepared(data=tmp_path, rows=ROWS, eval_split="test").val_data()) == 3
    assert len(prepared(data=tmp_path, rows=ROWS, holdout=0.2, points_per_user=5).train_data()) == 80


def test_tables_cover_every_split_and_history_keeps_the_latest_events(tmp_path):
    test = arrays()
    test["X_cat"][1, 0, 0] = 70
    np.savez(tmp_path / "train.npz", **arrays())
    np.savez(tmp_path / "test.npz", **test)
    task = prepared(data=tmp_path, history=2)
    assert [table.num_embeddings for table in task.build_model().dlrm.emb_l] == [10, 71, 5]
    assert task.train_data()[0][0][1].tolist() == [[2, 3, 4]]


@pytest.mark.parametrize(("trained", "scored", "history"), [(3, 3, None), (3, 5, None), (5, 4, 2)])
def test_the_model_sees_the_same_positions_whatever_length_a_file_has(tmp_path, trained, scored, history):
    """The first feature is the position in time. The second is the user's own, and counts up to 0."""
    for split, times in {"train": trained, "val": scored}.items():
        features = np.stack([np.arange(times) / times, np.arange(times) - times + 1])
        ids = arrays()["X_cat"][..., -times:]
        np.savez(tmp_path / f"{split}.npz", **arrays(X_cat=ids, X_int=features[:, None].repeat(20, axis=1)))
    task = prepared(data=tmp_path, history=history)
    for data in (task.train_data(), task.val_data()):
        np.testing.assert_allclose(data[0][1][0].T, [[0, 1 / 3, 2 / 3], [-2, -1, 0]], atol=1e-6)


def test_a_validation_file_with_trained_users_is_warned_of_and_takes_the_place_of_a_holdout(tmp_path, caplog):
    np.savez(tmp_path / "train.npz", **arrays(10))
    np.savez(tmp_path / "val.npz", **arrays(20))
    for options in [{"data": tmp_path}, {"data": tmp_path / "train.npz", "eval_data": tmp_path / "val.npz"}]:
        task = prepared(**options)
        assert (len(task.train_data()), len(task.val_data())) == (10, 20)
    assert "50% of the samples" in caplog.text


def test_options_that_are_given_beat_what_an_earlier_run_kept(tmp_path):
    np.savez(tmp_path / "train.npz", **arrays())
    kept = prepared(data=tmp_path, history=3).context.artifacts
    for options, expected in [({}, (3, [10, 5, 5])), ({"history": 2, "rows": ROWS}, (2, ROWS))]:
        task = Tbsm(data=tmp_path, **options)
        task.context.artifacts = dict(kept)
        task.prepare()
        assert (task.history, task.rows) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X_cat": np.full((3, 20, 5), 7)}, ", sample 0 (from 0): the category id 7 is outside its table"),
        ({"X_cat": np.full((3, 20, 5), -1, np.int32)}, ", sample 0 (from 0): the user id -1 is outside"),
        ({"X_cat": np.full((3, 20, 5), 2**32)}, ": X_cat[0, 0, 0] is 4294967296"),
        ({"X_cat": np.full((3, 20, 5), 0.5)}, ": X_cat[0, 0, 0] is 0.5"),
        ({"X_cat": np.zeros((20, 3, 5))}, ": X_cat has the shape (20, 3, 5)"),
        ({"X_cat": None}, " has the arrays ['X_int', 'y'], and lacks X_cat"),
        ({"X_int": np.full((1, 20, 5), np.nan)}, ": X_int[0, 0, 0] is nan"),
        ({"X_int": np.zeros((2, 20, 5))}, " has 2 features"),
        ({"y": np.arange(20)}, ": y[2] is 2"),
        ({"y": np.zeros(19)}, ": y has the shape (19,)"),
        ({"y": np.array([{}] * 20)}, ": Object arrays cannot be loaded"),
        ({"y": None}, " has no array y to score against"),
    ],
)
def test_a_bad_npz_is_refused_before_training(tmp_path, changes, message):
    np.savez(tmp_path / "train.npz", **arrays())
    np.savez(tmp_path / "val.npz", **arrays(**changes))
    with pytest.raises(InputError, match=re.escape(f"val.npz{message}")):
        prepared(data=tmp_path, rows=ROWS).train_data()


def test_an_npz_that_is_cut_short_anywhere_is_refused(tmp_path):
    np.savez_compressed(path := tmp_path / "train.npz", **arrays())
    whole = path.read_bytes()
    for size in range(0, len(whole), 37):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"train\.npz"):
            prepared(data=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inner": "dot", "heads": 2}, "has one head"),
        ({"model": "rnn", "tsl_seq": True}, "has no use for"),
        ({"layers": 2}, "task.layers is for"),
        ({"model": "gru"}, "task.model = 'gru'"),
        ({"rows": [1, 2]}, r"task.rows = \[1, 2\]"),
        ({"tsl_seq": True, "heads": 5}, "cannot share 4 events"),
        ({"history": 5}, "has histories of 4 events"),
        ({"eval_split": "test"}, "has no such split"),
        ({"data": "nowhere"}, "does not exist"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, options, message):
    np.savez(tmp_path / "train.npz", **arrays())
    with pytest.raises(InputError, match=message):
        prepared(**{"data": tmp_path} | options)
