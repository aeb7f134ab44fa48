"""Train heads from the cache: the built-in ones with `train_heads`, or any module with `train_module`."""

from .cache_dataset import CacheDataset, load_dataset
from .custom_heads import create_heads
from .dataset import TrainingDataset
from .fitting import fit_heads
from .fused_trainer import Run
from .pipeline import TrainConfig, get_directory_name, train_heads
from .split_selection import Splits, matches_model_name, select_splits
from .trainer import train_module

__all__ = [
    "CacheDataset",
    "Run",
    "Splits",
    "TrainConfig",
    "TrainingDataset",
    "create_heads",
    "fit_heads",
    "get_directory_name",
    "load_dataset",
    "matches_model_name",
    "select_splits",
    "train_heads",
    "train_module",
]
