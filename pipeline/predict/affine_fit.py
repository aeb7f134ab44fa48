"""Robust fit of the scale and shift that take relative inverse depth to known depths."""

import math

import numpy as np

OUTLIER_RESIDUAL = 0.5
"""Residuals in log depth are truncated here, so larger ones do not influence the shift."""

_MAX_SAMPLES = 4096
_SPAN_LIMITS = 1e-3, 10.0
"""Search range of log(far depth / near depth) over the points."""
_SPAN_PRIOR_STD = 0.2
"""Standard deviation of the log of the true span over the predicted one."""
_GRID_SIZE, _GRID_ROUNDS = 17, 7


def fit_scale_shift(y: np.ndarray, depth: np.ndarray, prior_span: float | None = None) -> tuple[float, float]:
    """Return the (alpha > 0, beta) that minimise the truncated L1 norm of log(depth * (alpha * y + beta)).

    For a fixed span, which is the log ratio of the farthest fitted depth to the nearest, the best scale is a median.
    The fit is therefore a search in one dimension, which needs no initial value and cannot diverge.

    Args:
        y: (N,) relative inverse depth, not constant.
        depth: (N,) positive metres.
        prior_span: The span under the current prediction. It regularises a fit to a few noisy points.
    """
    indices = np.linspace(0, len(y) - 1, min(len(y), _MAX_SAMPLES)).astype(np.intp)
    min_y, y_range = float(y.min()), float(y.max()) - float(y.min())
    unit_y, log_depth = (y[indices].astype(np.float64) - min_y) / y_range, np.log(depth[indices], dtype=np.float64)
    lower, upper = np.log(_SPAN_LIMITS)
    for _ in range(_GRID_ROUNDS):
        log_spans = np.linspace(lower, upper, _GRID_SIZE)
        slopes = np.expm1(np.exp(log_spans))
        residuals = np.log1p(slopes[:, None] * unit_y) + log_depth
        offsets = np.median(residuals, axis=1)
        losses = np.log(np.abs(residuals - offsets[:, None]).clip(max=OUTLIER_RESIDUAL).mean(axis=1) + 1e-12)
        if prior_span is not None:  # negative log posterior under Laplace noise of unknown width
            losses = (len(indices) - 2) * losses + ((log_spans - math.log(prior_span)) / _SPAN_PRIOR_STD) ** 2 / 2
        best = int(losses.argmin())
        lower, upper = log_spans[max(best - 1, 0)], log_spans[min(best + 1, _GRID_SIZE - 1)]
    far_inverse_depth = math.exp(-offsets[best])
    alpha = far_inverse_depth * float(slopes[best]) / y_range
    return alpha, far_inverse_depth - alpha * min_y
