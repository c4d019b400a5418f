"""`python -m benchmarks soak`: whether the lab server can be left running."""

from benchmarks.soak.command import main

__all__ = ["main"]
