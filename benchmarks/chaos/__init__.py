"""`python -m benchmarks chaos`: what random SIGKILLs cost a run."""

from benchmarks.chaos.command import main

__all__ = ["main"]
