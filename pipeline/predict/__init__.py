"""Metric depth for photos and videos. Needs heads, but no cache and no cluster."""

from .alignment import align_relative_depth
from .batch import PredictResult, predict_files
from .camera import Intrinsics
from .config import PredictConfig
from .known_distances import fit_known_distances
from .measurement import Measurement
from .point_clouds import point_cloud
from .prediction import Prediction
from .predictor import ModelConfig, Predictor, load
from .writers import Outputs, save

__all__ = [
    "Intrinsics",
    "Measurement",
    "ModelConfig",
    "Outputs",
    "PredictConfig",
    "PredictResult",
    "Prediction",
    "Predictor",
    "align_relative_depth",
    "fit_known_distances",
    "load",
    "point_cloud",
    "predict_files",
    "save",
]
