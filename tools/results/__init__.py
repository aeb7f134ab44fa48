"""Measure the tables of docs/results.md on real frames."""
