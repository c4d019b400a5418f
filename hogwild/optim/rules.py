"""The five optimisers as data: their arguments, their state, and the numbers that the kernels read."""

from collections.abc import Mapping
from typing import Any

from hogwild.errors import InputError, suggest

SGD, ADAM, ADAGRAD, RMSPROP, STOCK = range(5)

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}
DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0, "nesterov": False},
    "adam": _ADAM | {"decoupled_weight_decay": False},
    "adamw": _ADAM | {"weight_decay": 0.01, "decoupled_weight_decay": True},
    "adagrad": {"lr_decay": 0.0, "weight_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10},
    "rmsprop": {"alpha": 0.99, "eps": 1e-8, "weight_decay": 0.0, "momentum": 0.0, "centered": False},
}

# The columns of a group's row of numbers.
KIND, LR, SIGN, WEIGHT_DECAY, DECOUPLED, BETA1, BETA2, EPS, DAMPENING, LR_DECAY, VARIANT = range(11)
COLUMNS = 11


def complete(rule: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A group's arguments with torch's defaults filled in, checked."""
    group = DEFAULTS[rule] | {"maximize": False}
    for key in arguments.keys() - group.keys() - {"lr"}:
        raise InputError(f"The optimiser {rule} has no argument {key!r}. Remove it. {suggest(key, group)}")
    group |= arguments
    check(group)
    return group


def check(group: Mapping[str, Any]) -> None:
    for key in ("lr", "eps", "weight_decay", "momentum", "alpha", "lr_decay", "initial_accumulator_value"):
        if not group.get(key, 0) >= 0:
            raise InputError(f"The optimiser's {key} is {group[key]}. It must be 0 or more.")
    if not all(0 <= beta < 1 for beta in group.get("betas", ())):
        raise InputError(f"The optimiser's betas are {group['betas']}. Each must be from 0 to under 1.")
    if group.get("nesterov") and (not group["momentum"] or group["dampening"]):
        raise InputError("Nesterov momentum needs a momentum above 0 and no dampening. Set momentum.")


def state_names(rule: str, group: Mapping[str, Any]) -> tuple[str | None, str | None, str | None]:
    """torch's names for the first moment, the second, and the variant's extra, where each is needed."""
    momentum = "momentum_buffer" if group.get("momentum") else None
    match rule:
        case "sgd":
            return momentum, None, None
        case "adagrad":
            return None, "sum", None
        case "rmsprop":
            return momentum, "square_avg", "grad_avg" if group["centered"] else None
    return "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None


def numbers(rule: str, group: Mapping[str, Any]) -> list[float]:
    row = [0.0] * COLUMNS
    row[KIND] = {"sgd": SGD, "adam": ADAM, "adamw": ADAM, "adagrad": ADAGRAD, "rmsprop": RMSPROP}.get(
        rule, STOCK
    )
    if row[KIND] == STOCK:
        return row
    row[LR] = group["lr"]
    row[SIGN] = -1 if group["maximize"] else 1
    row[WEIGHT_DECAY] = group["weight_decay"]
    row[DECOUPLED] = group.get("decoupled_weight_decay", False)
    row[BETA1], row[BETA2] = group.get("betas") or (group.get("momentum", 0), group.get("alpha", 0))
    row[EPS] = group.get("eps", 0)
    row[DAMPENING] = group.get("dampening", 0)
    row[LR_DECAY] = group.get("lr_decay", 0)
    row[VARIANT] = any(group.get(key) for key in ("nesterov", "amsgrad", "centered"))
    return [float(value) for value in row]
