"""Benchmarks. Each is a command, `python -m benchmarks.NAME`, that exits with 1 if it misses a target."""
