"""Measurements, each beside its baseline: `python -m benchmarks --help`."""
