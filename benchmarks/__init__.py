"""Benchmarks of depthcal against other implementations. Run `python -m benchmarks --help`."""
