"""Trained heads, their files, and the heads directories of a cache."""

from .catalog import HeadsEntry, HeadsSource, find_heads, list_heads, load_heads
from .serialization import FORMAT, RECORD, STARTER
from .trained import STAND_INS, Heads, History, TrainingSet, compute_image_keys

__all__ = [
    "FORMAT",
    "RECORD",
    "STAND_INS",
    "STARTER",
    "Heads",
    "HeadsEntry",
    "HeadsSource",
    "History",
    "TrainingSet",
    "compute_image_keys",
    "find_heads",
    "list_heads",
    "load_heads",
]
