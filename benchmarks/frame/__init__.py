"""What every benchmark needs: rounds, statistics, the machine, memory, the launcher and a report."""

from benchmarks.frame.launcher import Launch, Run, launch
from benchmarks.frame.memory import MB, PeakPss, tree_pss
from benchmarks.frame.report import Report, Row, report_options, table
from benchmarks.frame.rounds import Spread, interleave, ratio, spread

__all__ = [
    "MB",
    "Launch",
    "PeakPss",
    "Report",
    "Row",
    "Run",
    "Spread",
    "interleave",
    "launch",
    "ratio",
    "report_options",
    "spread",
    "table",
    "tree_pss",
]
