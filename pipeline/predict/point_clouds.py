"""Coloured point clouds in the camera's frame: x right, y down, z forward, in metres."""

import math
from pathlib import Path

import numpy as np

from ..errors import DepthcalError
from ..utils.io import write_atomically
from .prediction import Prediction

MAX_POINTS = 2_000_000
POINT_DTYPE = np.dtype([("x", "<f4"), ("y", "<f4"), ("z", "<f4"), ("red", "u1"), ("green", "u1"), ("blue", "u1")])

_MAX_OBLIQUENESS = 12
"""A pixel is a flying pixel if its depth exceeds this multiple of its tangent plane's distance from the camera."""


def point_cloud(prediction: Prediction, max_points: int = MAX_POINTS) -> np.ndarray:
    """Return a structured array (x, y, z, red, green, blue) of at most `max_points` points on a regular pixel grid.

    Pixels that are out of range and flying pixels at depth edges are omitted.
    """
    if max_points < 1:
        raise DepthcalError(f"`max_points` must be at least 1; got {max_points}.")
    camera, (height, width) = prediction.camera, prediction.depth.shape
    step = 1
    while math.ceil(height / step) * math.ceil(width / step) > max_points:
        step += 1
    depth, is_kept = prediction.depth[::step, ::step], ~prediction.out_of_range[::step, ::step]
    if is_kept.any() and min(depth.shape) > 1:
        foreground_depth = float(np.quantile(depth[is_kept], 0.25))
        is_kept &= ~_find_flying_pixels(depth, foreground_depth, camera.fx / step, camera.fy / step)

    rows, columns = np.nonzero(is_kept)
    points = np.empty(len(rows), POINT_DTYPE)
    points["x"], points["y"], points["z"] = camera.unproject_pixels(columns * step, rows * step, depth[is_kept])
    points["red"], points["green"], points["blue"] = prediction.image[::step, ::step][is_kept].T
    return points


def _find_flying_pixels(depth: np.ndarray, foreground_depth: float, fx: float, fy: float) -> np.ndarray:
    """Return where the backbone has blurred a depth discontinuity into a surface along the line of sight.

    The gradient of a plane's inverse depth is one over its distance from the camera. Far pixels are compared with
    `foreground_depth` instead of their own depth, which keeps a road up to the horizon.
    """
    row_gradient, column_gradient = np.gradient(1 / depth)
    return np.hypot(column_gradient * fx, row_gradient * fy) * np.minimum(depth, foreground_depth) > _MAX_OBLIQUENESS


def write_ply(path: Path, points: np.ndarray) -> None:
    """Write `point_cloud`'s points as binary PLY."""
    header = [
        "ply",
        "format binary_little_endian 1.0",
        "comment metres; x right, y down, z forward",
        f"element vertex {len(points)}",
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {colour}" for colour in ("red", "green", "blue")),
        "end_header\n",
    ]
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write("\n".join(header).encode("ascii"))
        file.write(points.data)
