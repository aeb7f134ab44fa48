"""Fit a prediction's scale and shift to known distances, sparse depth and known lengths."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..errors import DepthcalError
from ..kernels import compute_half_width
from .affine_fit import OUTLIER_RESIDUAL, fit_scale_shift
from .arrays import MapInput, convert_map
from .prediction import KnownFit, Prediction, create_no_depth_error, parse_rows

log = logging.getLogger(__name__)

Distance = tuple[float, float, float]
"""(column, row, z-depth in metres) of one pixel of the upright image."""
KnownLength = tuple[float, float, float, float, float]
"""(column, row, column, row, metres): the straight-line length between the surfaces at two pixels."""

MIN_DEPTH_RATIO = 1.15
"""Points whose depths span less than this ratio do not determine the shift."""
MIN_CALIBRATION_POINTS = 20
"""From this many points, their residuals set the width of the interval."""
INTERVAL_PER_MEDIAN = 3.6
"""Ratio of the 90th percentile of the absolute residuals over an image to their median at many known points."""
MAX_PINNED_HALF_WIDTH = 0.6
"""Once the scale is known, only the error of the relative depth remains. It limits the interval, in log depth."""

_MIN_INTERVAL_FACTOR = 0.1
_MAX_SENSOR_FACTOR = 100.0
_MAX_ASPECT_ERROR = 0.05
_MAX_SENSOR_POINTS = 100_000


def fit_known_distances(
    prediction: Prediction,
    distances: Sequence[Distance] | np.ndarray = (),
    lengths: Sequence[KnownLength] | np.ndarray = (),
    sparse_depth: MapInput | None = None,
) -> Prediction:
    """Return `prediction` fitted to what is known of the scene, or unchanged if nothing is given.

    Args:
        prediction: The prediction to correct.
        distances: One point fixes the scale. More, at different depths, also fix the shift.
        lengths: They fix the scale. Each counts as much as one point.
        sparse_depth: (h, w) z-depth in metres that covers the image at any resolution. 0 and NaN mean missing.
    """
    points = _parse_known_values(distances, "Each known distance", ("column", "row", "metres"))
    segments = _parse_known_values(lengths, "Each known length", ("column", "row", "column", "row", "metres"))
    if sparse_depth is not None:
        points = np.concatenate([points, _list_sensor_points(prediction, sparse_depth)])
    if not len(points) and not len(segments):
        return prediction

    y, known_depth = _sample_points(prediction, points)
    fitted = _fit_points(prediction, y, known_depth) if len(y) else replace(prediction, pinned="scale")
    point_residuals = np.log(known_depth * (fitted.alpha * y + fitted.beta))
    fitted = _calibrate_interval(fitted, y, point_residuals)
    length_residuals = np.array([_compute_length_residual(fitted, segment) for segment in segments])
    # The points have been fitted already, so each votes for leaving the scale unchanged.
    log_factor = float(np.median(np.concatenate([np.zeros(len(y)), length_residuals])))
    residuals = np.abs(np.concatenate([point_residuals, length_residuals]) - log_factor)
    inlier_count = int((residuals[: len(y)] < OUTLIER_RESIDUAL).sum())
    record = KnownFit(len(y), inlier_count, len(segments), float(np.median(residuals)))
    return replace(fitted.scale_depth(math.exp(log_factor)), known_fit=record)


def _parse_known_values(values: object, subject: str, column_names: tuple[str, ...]) -> np.ndarray:
    rows = parse_rows(values, subject, column_names)
    for metres in rows[~((rows[:, -1] > 1e-6) & (rows[:, -1] < 1e6)), -1][:1]:
        raise DepthcalError(f"{subject} must be a positive number of metres, between 1e-6 and 1e6; got {metres:g}.")
    return rows


def _list_sensor_points(prediction: Prediction, sparse_depth: MapInput) -> np.ndarray:
    """Return the (N, 3) column, row and metres of the valid cells of `sparse_depth`."""
    depth = convert_map(sparse_depth, "sparse_depth")
    height, width = prediction.relative.shape
    row_scale, column_scale = height / depth.shape[0], width / depth.shape[1]
    if abs(row_scale / column_scale - 1) > _MAX_ASPECT_ERROR:
        raise DepthcalError(
            f"`sparse_depth` is {depth.shape[1]}x{depth.shape[0]}, which is not the aspect ratio of the "
            f"{width}x{height} image. Register it to the upright image."
        )
    rows, columns = np.nonzero(np.isfinite(depth) & (depth > 0))
    if not len(rows):
        raise DepthcalError("`sparse_depth` has no positive finite value. Give z-depth in metres, with 0 for missing.")
    step = math.ceil(len(rows) / _MAX_SENSOR_POINTS)
    rows, columns = rows[::step], columns[::step]
    points = np.stack([(columns + 0.5) * column_scale, (rows + 0.5) * row_scale, depth[rows, columns]], axis=1)
    ratios = points[:, 2] / prediction.depth[prediction.index_pixels(points[:, 0], points[:, 1])]
    if np.count_nonzero(ratios > _MAX_SENSOR_FACTOR) > len(ratios) / 2:
        raise DepthcalError(
            f"The median of `sparse_depth` is {np.median(points[:, 2]):g}, over {_MAX_SENSOR_FACTOR:g} times the "
            "predicted depth. Convert it to metres."
        )
    return points


def _sample_points(prediction: Prediction, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Y and the known depth of the points that have a finite predicted depth."""
    index = prediction.index_pixels(points[:, 0], points[:, 1])
    y = prediction.relative[index].astype(np.float64)
    is_usable = ~prediction.compute_sky_mask()[index] & (prediction.alpha * y + prediction.beta > 0)
    if not is_usable.all():
        if len(points) <= 2 or not is_usable.any():
            raise create_no_depth_error(*points[is_usable.argmin(), :2])
        log.warning("Skipped %d of %d known distances that are sky or out of range.", (~is_usable).sum(), len(points))
    return y[is_usable], points[is_usable, 2]


def _fit_points(prediction: Prediction, y: np.ndarray, known_depth: np.ndarray) -> Prediction:
    predicted_depth = 1 / (prediction.alpha * y + prediction.beta)
    scaled = prediction.scale_depth(math.exp(np.median(np.log(known_depth / predicted_depth))))
    predicted_ratio = predicted_depth.max() / predicted_depth.min()
    if min(known_depth.max() / known_depth.min(), predicted_ratio) < MIN_DEPTH_RATIO:
        return replace(scaled, pinned="scale")

    _check_depth_order(known_depth, predicted_depth)
    if len(y) == 2:
        alpha = float((1 / known_depth[0] - 1 / known_depth[1]) / (y[0] - y[1]))
        beta = float(1 / known_depth[0] - alpha * y[0])
    else:
        alpha, beta = fit_scale_shift(y, known_depth, prior_span=math.log(predicted_ratio))
    fitted_depth = 1 / (alpha * y + beta)
    trusted_range = (
        min(scaled.trusted_range[0], float(fitted_depth.min()) / MIN_DEPTH_RATIO),
        max(scaled.trusted_range[1], float(min(fitted_depth.max(), known_depth.max())) * MIN_DEPTH_RATIO),
    )
    return replace(scaled, alpha=alpha, beta=beta, trusted_range=trusted_range, pinned="scale and shift")


def _check_depth_order(known_depth: np.ndarray, predicted_depth: np.ndarray) -> None:
    """Refuse points that are in reverse order, unless there are enough of them to contain outliers by chance."""
    rank_correlation = np.corrcoef(known_depth.argsort().argsort(), predicted_depth.argsort().argsort())[0, 1]
    if rank_correlation < -0.8 and (len(known_depth) == 2 or len(known_depth) >= MIN_CALIBRATION_POINTS):
        near, far = known_depth.argmin(), known_depth.argmax()
        raise DepthcalError(
            f"The known distances ({known_depth[near]:g} m to {known_depth[far]:g} m) are in the opposite order to "
            f"the predicted depths ({predicted_depth[near]:.2f} m to {predicted_depth[far]:.2f} m). Give depth, not "
            "inverse depth, at (column, row) with the origin at the top left."
        )


def _calibrate_interval(prediction: Prediction, y: np.ndarray, residuals: np.ndarray) -> Prediction:
    """Rescale `spread` to the median of `residuals`, which outliers barely move. With few points, only limit it."""
    has_enough_points = len(y) >= MIN_CALIBRATION_POINTS
    depth = 1 / (prediction.alpha * y + prediction.beta) if has_enough_points else prediction.trusted_depth(64)
    depth = torch.from_numpy(depth[np.isfinite(depth)])
    half_widths = compute_half_width(depth, torch.tensor(prediction.spread)).numpy().clip(min=1e-6)
    if has_enough_points:
        factor = INTERVAL_PER_MEDIAN * (1 + 5 / len(y)) * float(np.median(np.abs(residuals) / half_widths))
        factor = max(factor, _MIN_INTERVAL_FACTOR)
    else:
        factor = min(1.0, MAX_PINNED_HALF_WIDTH / float(np.median(half_widths))) if len(half_widths) else 1.0
    constant, linear, inverse = prediction.spread
    return replace(prediction, spread=(constant * factor, linear * factor, inverse * factor))


def _compute_length_residual(prediction: Prediction, segment: np.ndarray) -> float:
    """Return the log ratio of a `KnownLength` to the predicted length."""
    start_column, start_row, end_column, end_row, metres = segment
    if math.hypot(end_column - start_column, end_row - start_row) < 1:
        raise DepthcalError(
            f"Both ends of the known length of {metres:g} m are at column {start_column:g}, row {start_row:g}. "
            "Give two different pixels."
        )
    return math.log(metres / prediction.measure_length((start_column, start_row), (end_column, end_row)).metres)
