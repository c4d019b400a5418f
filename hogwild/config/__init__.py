"""The settings of a run: one frozen, typed schema, and the layers of values that are merged into it."""

from hogwild.config.dotted import flatten, nest, plain
from hogwild.config.layers import (
    MAX_FILE_BYTES,
    combine,
    parse_assignments,
    read_file,
    read_settings,
    resolve,
    without_replaced_limits,
)
from hogwild.config.schema import (
    MAX_WORKERS,
    Cluster,
    Config,
    Count,
    Hyperparameters,
    Log,
    Natural,
    Optim,
    Schedule,
    Table,
    keys,
    validate,
)

__all__ = [
    "MAX_FILE_BYTES",
    "MAX_WORKERS",
    "Cluster",
    "Config",
    "Count",
    "Hyperparameters",
    "Log",
    "Natural",
    "Optim",
    "Schedule",
    "Table",
    "combine",
    "flatten",
    "keys",
    "nest",
    "parse_assignments",
    "plain",
    "read_file",
    "read_settings",
    "resolve",
    "validate",
    "without_replaced_limits",
]
