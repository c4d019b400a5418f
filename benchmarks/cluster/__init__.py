"""`python -m benchmarks cluster`: two hosts in network namespaces, beside one host and DDP."""

from benchmarks.cluster.command import main

__all__ = ["main"]
