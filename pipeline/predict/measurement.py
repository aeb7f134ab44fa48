"""Distances and lengths between 3D points, with 90% intervals derived from the heads' depth interval."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ..kernels import compute_half_width

# Fitted by the interval score on NYU validation frames and on training frames of streets and other cameras.
SCALE_WEIGHT = 1.1
"""Half-width of the error that scales a whole segment, as a multiple of the depth interval's half-width."""
SHAPE_WEIGHT, MAX_SHAPE_ERROR = 2.5, 0.4
"""Half-width of the error in two distant points' log depth ratio, as a multiple of the depth interval's, and its
limit. A wider depth interval reflects an uncertain scale, which does not change the ratio."""
CORRELATION_LENGTH = 0.25
"""Separation, as a fraction of the distance from the camera, over which two points' depth errors decorrelate."""


class Measurement(NamedTuple):
    """A value in metres, and the ends of its 90% interval."""

    metres: float
    lower: float
    upper: float


def estimate_distance(point: np.ndarray, spread: tuple[float, float, float]) -> Measurement:
    """Return the distance from the camera to the (3,) `point`."""
    return _create_measurement(math.hypot(*point), _compute_mean_half_width([point[2]], spread))


def estimate_length(start: np.ndarray, end: np.ndarray, spread: tuple[float, float, float]) -> Measurement:
    """Return the length between two (3,) points.

    The interval adds two errors in quadrature, in log length. One scales both points alike. The other moves them in
    opposite directions along their rays, which matters most for short segments and for those along the line of sight.
    """
    length = math.dist(start, end)
    if not length:
        return Measurement(0.0, 0.0, 0.0)
    half_width = _compute_mean_half_width([start[2], end[2]], spread)
    separation = 2 * length / (math.hypot(*start) + math.hypot(*end))
    shape_error = min(SHAPE_WEIGHT * half_width, MAX_SHAPE_ERROR) * (1 - math.exp(-separation / CORRELATION_LENGTH))
    ratio = math.exp(shape_error / 2)
    longest = max(math.dist(start * ratio, end / ratio), math.dist(start / ratio, end * ratio))
    return _create_measurement(length, math.hypot(SCALE_WEIGHT * half_width, math.log(longest / length)))


def _compute_mean_half_width(depths: list[float], spread: tuple[float, float, float]) -> float:
    half_width = float(compute_half_width(torch.tensor(depths), torch.tensor(spread)).mean())
    return min(half_width, 50.0)  # keeps exp() finite


def _create_measurement(metres: float, half_width: float) -> Measurement:
    return Measurement(metres, metres * math.exp(-half_width), metres * math.exp(half_width))
