"""Measurements of hogwild against its peers: `python -m benchmarks --help`, and docs/performance.md."""
