"""Benchmarks. `python -m benchmarks` and each `python -m benchmarks.NAME` exit with 1 if they miss a target."""
