"""Reproduces every figure of docs/performance.md: `python -m benchmarks --help`."""
