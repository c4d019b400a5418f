"""What every test gets: its own lease folder, a seed, one thread, a warm fork server, and a GPU or a skip."""

import random

import numpy as np
import pytest
import torch

from tests.launching import kept_children


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_leases(tmp_path_factory):
    """Keeps the tests' runs apart from real ones on this machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOGWILD_LEASE_DIR", str(tmp_path_factory.mktemp("leases")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


@pytest.fixture(autouse=True)
def warm(monkeypatch):
    """Runs that start in this process share one fork server, which spares each an import of torch."""
    for module in ("fit", "spawn", "named"):
        monkeypatch.setattr(f"hogwild.launch.{module}.Children", kept_children)
