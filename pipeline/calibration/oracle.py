"""Scale and shift fitted to one image's own ground truth: the oracle and median scaling.

Both take flat arrays: `y` float16 or float32, and `depth` uint16 or float32 in units of 1 / `per_metre` metres, with 0
for invalid pixels. Both release the GIL.
"""

import math

import numpy as np

from ..constants import EPSILON
from ..kernels.cpu.intrinsics import compile_kernel, to_float, view_for_numba


def fit_oracle(y: np.ndarray, depth: np.ndarray, per_metre: float) -> tuple[float, float]:
    """Eq. 9: the least-squares (alpha, beta) in inverse depth, in float64 and unclamped. NaN with no valid pixel.

    Where Y is constant, alpha is exactly 0 and beta is the mean inverse depth.
    """
    return _solve_least_squares(*_get_kernel_inputs(y, depth), float(per_metre))


def fit_median(y: np.ndarray, depth: np.ndarray, per_metre: float) -> tuple[float, float]:
    """Median scaling: the (alpha, 0) that gives 1 / Y the ground truth's median. Alpha is NaN with no valid pixel."""
    if y.dtype == np.float16 and depth.dtype == np.uint16:
        median_y, median_depth = _find_median_pairs_16_bit(*_get_kernel_inputs(y, depth))
    else:
        valid = depth > 0
        median_y, median_depth = _find_median_pair(y[valid]), _find_median_pair(depth[valid])
    relative = sum(1 / max(value, EPSILON) for value in median_y)
    return relative / sum(median_depth) * float(per_metre), 0.0


def _get_kernel_inputs(y: np.ndarray, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if y.shape != depth.shape:
        raise ValueError(f"y and depth must have the same shape; got {y.shape} and {depth.shape}")
    return view_for_numba(y), view_for_numba(depth)


@compile_kernel
def _solve_least_squares(y: np.ndarray, depth: np.ndarray, per_metre: float) -> tuple[float, float]:
    first = 0
    while first < len(y) and not depth[first] > 0:
        first += 1
    if first == len(y):
        return math.nan, math.nan
    # Subtracting one of Y's values avoids catastrophic cancellation in E[y y] - E[y] E[y].
    origin = np.float64(to_float(y[first]))
    n = sum_y = sum_g = sum_yy = sum_yg = 0.0
    for i in range(len(y)):
        valid = depth[i] > 0
        offset, inverse = to_float(y[i]) - origin, min(per_metre / depth[i], 1 / EPSILON)  # Eq. 8
        dy, g = (offset, inverse) if valid else (0.0, 0.0)
        n += 1.0 if valid else 0.0
        sum_y += dy
        sum_g += g
        sum_yy += dy * dy
        sum_yg += dy * g
    mean_y, mean_g = sum_y / n, sum_g / n
    alpha = (sum_yg / n - mean_y * mean_g) / max(sum_yy / n - mean_y * mean_y, EPSILON)
    return alpha, mean_g - alpha * (origin + mean_y)


def _find_median_pair(values: np.ndarray) -> tuple[float, float]:
    """The two values whose mean is the median."""
    if not values.size:
        return math.nan, math.nan
    upper = values.size // 2
    values = np.partition(values.astype(np.float32), upper)
    return float(values[: (values.size + 1) // 2].max()), float(values[upper])


@compile_kernel
def _find_median_pairs_16_bit(y: np.ndarray, depth: np.ndarray) -> tuple[tuple[float, float], tuple[float, float]]:
    """`_find_median_pair` of the valid Y and depth, from histograms. Negative Y counts as 0: both are clamped."""
    counts = np.zeros((2, 1 << 16), np.uint32)
    y_counts, depth_counts, bits = (
        counts[0],
        counts[1],
        y.view(np.uint16),
    )  # positive float16 values sort as their bits do
    quarter = np.uint64(len(y) // 4)
    for first in range(quarter):
        for part in range(4):  # interleaved: adjacent pixels often share a bin, which stalls the store
            i = first + np.uint64(part) * quarter
            if depth[i]:
                y_counts[bits[i]] += 1
                depth_counts[depth[i]] += 1
    for tail in range(len(y) - len(y) % 4, len(y)):
        y_counts[bits[tail]] += depth[tail] > 0
        depth_counts[depth[tail]] += 1
    depth_counts[0] = 0
    y_counts[0] += y_counts[1 << 15 :].sum()
    n = np.int64(depth_counts.sum())
    if n == 0:
        return (math.nan, math.nan), (math.nan, math.nan)
    keys = np.empty((2, 2), np.int64)
    for row in range(2):
        key = cumulative = 0
        for side in range(2):
            while cumulative + counts[row, key] <= (n - 1 + side) // 2:
                cumulative += counts[row, key]
                key += 1
            keys[row, side] = key
    median_y = np.float64(to_float(np.int16(keys[0, 0]))), np.float64(to_float(np.int16(keys[0, 1])))
    return median_y, (np.float64(keys[1, 0]), np.float64(keys[1, 1]))
