"""What a rank gets of the launcher's objects."""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

import hogwild
from hogwild.config import resolve
from hogwild.launch import tasks
from hogwild.launch.shipping import Shipment
from hogwild.runs.sources import Sources
from tests.launching import kept_children


def test_only_what_is_neither_shared_nor_mapped_is_copied(tmp_path):
    np.save(tmp_path / "big.npy", np.zeros((1000, 1000), np.float32))
    mapped, plain = np.load(tmp_path / "big.npy", mmap_mode="r+"), torch.zeros(1024)
    cargo = [
        mapped,
        mapped[::2, 5:],
        torch.from_numpy(mapped),
        torch.zeros(9999).share_memory_(),
        plain,
        plain[3:],
    ]
    shipment = Shipment([*cargo, plain.numpy()], Sources())
    assert shipment.data_bytes == plain.nbytes
    assert shipment.pickled_bytes < 100_000


def test_a_rank_sees_the_same_values_and_its_writes_are_its_own(tmp_path):
    def values():
        np.save(tmp_path / f"{os.getpid()}.npy", np.arange(4000.0).reshape(40, 100))
        mapped = np.load(tmp_path / f"{os.getpid()}.npy", mmap_mode="r")
        grid = np.arange(10_000).reshape(100, 100)
        arrays = [
            grid,
            grid.T,
            grid[::-1],
            grid[:, ::7],
            mapped[3:, ::2],
            np.array(["a" * 600, "b"]),
            grid[:0],
        ]
        tensors = [torch.arange(600).bfloat16(), torch.arange(900.0).reshape(30, 30).t(), torch.empty(0)]
        return arrays, [*tensors, torch.tensor([True]), torch.eye(40).to_sparse()]

    def compare(rank, arrays, tensors):
        np.testing.assert_equal(arrays, values()[0])
        torch.testing.assert_close(tensors, values()[1])
        arrays[0][:] = tensors[1][:] = -1

    arrays, tensors = values()
    hogwild.spawn(compare, (arrays, tensors), workers=2, max_restarts=0, run_dir=tmp_path / "run")
    assert (arrays[0].min(), tensors[1].min()) == (0, 0)


def test_ranks_read_data_and_tables_from_the_common_blocks(tmp_path):
    def block_of(tensor):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return line
        return None

    class Large(hogwild.Task):
        def build_model(self):
            return torch.nn.Embedding(1000, 8, sparse=True)

        def train_data(self):
            self.data = TensorDataset(torch.arange(1000))
            return self.data

        def step(self, model, batch):
            assert "hogwild-data" in block_of(self.data.tensors[0])
            assert "hogwild-tables" in block_of(model.weight)
            return model(batch[0]).sum()

    result = hogwild.fit(Large(), workers=2, epochs=1, sync={"mode": "replica"}, run_dir=tmp_path)
    assert (result.samples, result.restarts) == (1000, 0)


def test_hooks_settings_and_temporary_folders_reach_the_ranks(tmp_path):
    class Masked(hogwild.Task):
        def __init__(self, file):
            self.name = file.name

        def prepare(self):
            self.scratch = tempfile.TemporaryDirectory()

        def build_model(self):
            model = torch.nn.Linear(2, 1)
            torch.nn.init.zeros_(model.weight)
            model.weight.register_hook(lambda grad: grad * torch.tensor([1.0, 0.0]))
            return model

        def train_data(self):
            return torch.ones(8, 2)

        def step(self, model, batch):
            assert os.path.isdir(self.scratch.name)
            assert torch.get_float32_matmul_precision() == "high"
            return model(batch).sum()

    torch.set_float32_matmul_precision("high")
    try:
        with open(__file__) as file, kept_children() as children:
            config = resolve({}, {"workers": 1, "max_restarts": 0, "run_dir": tmp_path})
            tasks.train(Masked(file), config, Sources(), None, children, owned=True)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (hogwild.load_state_dict(tmp_path)["weight"] != 0).tolist() == [[True, False]]
