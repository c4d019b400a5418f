from pathlib import Path

import numpy as np
from click.testing import CliRunner

from benchmarks import tbsm
from hogwild.workloads.tbsm.samples import Samples, read_samples, write_samples


def test_the_random_samples_reach_across_their_tables():
    with tbsm.taobao_sized(0.01) as settings:
        samples = read_samples(Path(settings["task"]["data"], "train.npz"))
    for ids, rows in zip(samples.ids, settings["task"]["rows"], strict=True):
        assert ids.max() < rows and len(np.unique(ids)) > 0.9 * rows


def test_popularity_counts_only_positives_of_training(tmp_path):
    def write(split, items, labels, categories):
        ids, subjects = np.zeros((3, len(items), 2), np.int32), np.stack([items, items], axis=1)
        ids[2] = categories
        write_samples(tmp_path / f"{split}.npz", Samples(ids, np.array(labels), subjects=subjects))

    write("train", [1, 2, 2], [1, 0, 0], 0)
    write("test", [1, 2, 3], [1, 0, 0], [[0, 0], [4, 4], [4, 5]])
    lines = CliRunner().invoke(tbsm.baselines, [str(tmp_path)]).output.splitlines()
    assert [line.split("|")[2].strip() for line in lines[2:]] == ["1.000", "0.250"]
