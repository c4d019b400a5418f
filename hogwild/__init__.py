"""Lock-free multi-process training for PyTorch.

Names are imported on first use, so that `--help`, the server and its clients never load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from hogwild import optim as optim
    from hogwild.data.envs import EnvDataset as EnvDataset
    from hogwild.errors import InputError as InputError
    from hogwild.errors import RunFailed as RunFailed
    from hogwild.launch.fit import fit as fit
    from hogwild.launch.spawn import spawn as spawn
    from hogwild.rank.own_loop import counter as counter
    from hogwild.rank.own_loop import global_step as global_step
    from hogwild.rank.own_loop import log as log
    from hogwild.rank.own_loop import should_stop as should_stop
    from hogwild.runs.summary import Result as Result
    from hogwild.runs.weights import load_state_dict as load_state_dict
    from hogwild.shared.handover import ensure_shared_grads as ensure_shared_grads
    from hogwild.task import Task as Task

_HOMES = {
    "EnvDataset": "hogwild.data.envs",
    "InputError": "hogwild.errors",
    "Result": "hogwild.runs.summary",
    "RunFailed": "hogwild.errors",
    "Task": "hogwild.task",
    "counter": "hogwild.rank.own_loop",
    "ensure_shared_grads": "hogwild.shared.handover",
    "fit": "hogwild.launch.fit",
    "global_step": "hogwild.rank.own_loop",
    "load_state_dict": "hogwild.runs.weights",
    "log": "hogwild.rank.own_loop",
    "should_stop": "hogwild.rank.own_loop",
    "spawn": "hogwild.launch.spawn",
}
__all__ = [*_HOMES, "optim"]


def __getattr__(name: str) -> Any:
    if name == "optim":
        return import_module("hogwild.optim")
    if name not in _HOMES:
        raise AttributeError(f"module 'hogwild' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
