"""Fused kernels: the depth loss and metrics in one pass over the pixels, and a linear layer with its AdamW update."""

from .fused_linear import compute_adamw_hyperparameters, create_moments, linear, linear_step
from .loss import compute_depth_loss, depth_loss
from .metrics import depth_metrics
from .pixel_batch import WIDE_LOAD, Pixels
from .reference import COLUMNS, METRICS, compute_half_width, metric_depth

__all__ = [
    "COLUMNS",
    "METRICS",
    "WIDE_LOAD",
    "Pixels",
    "compute_adamw_hyperparameters",
    "compute_depth_loss",
    "compute_half_width",
    "create_moments",
    "depth_loss",
    "depth_metrics",
    "linear",
    "linear_step",
    "metric_depth",
]
