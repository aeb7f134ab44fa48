"""Rebuild and score the starter model."""
