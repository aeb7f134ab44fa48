"""Rigid transforms, lens distortion and resampling of depth maps."""

from collections.abc import Sequence

import numpy as np

ASPECT_RATIO_TOLERANCE = 0.015
"""Covers rounding and ScanNet, whose 1296x968 images have 640x480 depth."""


def has_same_aspect_ratio(size: Sequence[int], other_size: Sequence[int]) -> bool:
    """Return whether two (height, width) sizes have the same shape within `ASPECT_RATIO_TOLERANCE`."""
    return abs(size[0] * other_size[1] / (size[1] * other_size[0]) - 1) <= ASPECT_RATIO_TOLERANCE


def resize_nearest(values: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resample (H, W, ...) `values` to (height, width) at pixel centres, without mixing values across edges."""
    if values.shape[:2] == tuple(size):
        return values
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(values.shape, size, strict=False)
    )
    return values[rows[:, None], columns]


def make_rigid_transform(quaternion: Sequence[float], translation: Sequence[float]) -> np.ndarray:
    """Return the (4, 4) matrix of a rotation quaternion (w, x, y, z) followed by a translation."""
    w, x, y, z = np.array(quaternion) / np.linalg.norm(quaternion)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = np.eye(3) + 2 * w * cross + 2 * cross @ cross, translation
    return matrix


def distort_coordinates(x: np.ndarray, y: np.ndarray, coefficients: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Apply Brown-Conrady distortion (k1, k2, p1, p2, k3, k4, k5, k6) to normalized image coordinates."""
    if not any(coefficients):
        return x, y
    k1, k2, p1, p2, k3, k4, k5, k6 = (*coefficients, *[0.0] * 8)[:8]
    r2 = x * x + y * y
    radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
    return x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)


def resize_map(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a 2D map as float32 of `shape`, resized bilinearly with antialiasing."""
    from PIL import Image

    values = values.astype(np.float32, copy=False)
    if values.shape == tuple(shape):
        return values
    return np.array(Image.fromarray(values).resize((shape[1], shape[0]), Image.Resampling.BILINEAR))
