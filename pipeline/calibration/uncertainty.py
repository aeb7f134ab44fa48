"""90% prediction intervals: how their width depends on the image, and how it is fitted to held-out errors."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import compute_half_width

COVERAGE, MAX_COVERAGE = 0.9, 0.92
MAX_WIDTH_RATIO, MIN_FRAME_COUNT = 0.97, 50
"""The width varies with depth only if that makes it this fraction of a constant width, on at least this many frames."""
COEFFICIENT_GRID = (0, 0.1, 0.3, 1)
DISTANCE_EXPONENT, EXTRAPOLATION_EXPONENT = 1.5, 1.5
"""The width grows with this power of the distance, and with this further power beyond the held-out distances."""
NORMAL_QUANTILE = 1.645
"""Half the width of a central 90% interval, in standard deviations."""
MAX_RISK_VARIANCE = 0.12
MAX_WIDTH_FACTOR = 12.0
MAX_HALF_WIDTH = 2.3
"""No factor widens an interval beyond this, which is ten times nearer to ten times further."""
FULL_WEIGHT_DISTANCE = 5 / 3
"""In units of the lower end of the held-out distances."""
MIN_UNKNOWN_FOCAL_FACTOR, MAX_UNKNOWN_FOCAL_FACTOR = 1.03, 2.0
PRIOR_HALF_WIDTH = 0.6
"""In log depth. Used if no frame could be held out. Otherwise it counts as one frame in a geometric mean."""


class HeldOutErrors(NamedTuple):
    """The errors of a model at P pixels of each of B images that it was not trained on."""

    error: Tensor
    """(B, P): the absolute error of log depth."""
    normalized_depth: Tensor
    """(B, P): predicted depth, divided by the predicted depth at the image's mean Y."""
    weight: Tensor
    """(B,), with sum 1."""


def compute_width_factor(distance: Tensor, distance_range: Tensor) -> Tensor:
    """Return the (B,) factor of the interval's width, for each image's `distance` to the nearest training image.

    `distance_range` (2,) spans the distances of the held-out images. The factor is 1 at and below its lower end.
    """
    low, high = distance_range[0], distance_range[1]
    factor = (distance / low).clamp(min=1) ** DISTANCE_EXPONENT
    return (factor * (distance / high).clamp(min=1) ** EXTRAPOLATION_EXPONENT).clamp(max=MAX_WIDTH_FACTOR)


def compute_distance_weight(distance: Tensor, distance_range: Tensor) -> Tensor:
    """Return (B,) weights that rise from 0 for an image like the training images to 1 for one that is far from them."""
    return ((distance / distance_range[0] - 1) / (FULL_WEIGHT_DISTANCE - 1)).clamp(0, 1)


def compute_unknown_focal_factor(full_factor: Tensor, distance_weight: Tensor) -> Tensor:
    """Return the (B,) factor of the width. An estimated focal length is accurate near the training images only."""
    min_factor = full_factor.clamp(max=MIN_UNKNOWN_FOCAL_FACTOR)
    return min_factor + (full_factor - min_factor) * distance_weight


def compute_risk_factor(half_width: Tensor, base_half_width: Tensor) -> Tensor:
    """Return the factor of inverse depth that minimizes the expected relative error, for a widened interval.

    With a log-normal error of variance v, that is exp(v). Training has accounted for the variance of `base_half_width`.
    """
    return ((half_width.square() - base_half_width.square()) / NORMAL_QUANTILE**2).clamp(0.0, MAX_RISK_VARIANCE).exp()


def compute_weighted_quantile(values: Tensor, weight: Tensor, quantile: float) -> Tensor:
    """Return the `quantile` of `values` (B, P), where row b has the total weight `weight[b]`."""
    sorted_values, order = values.flatten().sort()
    cumulative = weight.double()[order // values.shape[1]].cumsum(0)
    return sorted_values[torch.searchsorted(cumulative, quantile * cumulative[-1]).clamp(max=len(order) - 1)]


def get_target_coverage(sample_count: float) -> float:
    """Conformal risk control: a new sample is one of `sample_count` + 1, so the others need a higher coverage."""
    return min(COVERAGE * (sample_count + 1) / sample_count, MAX_COVERAGE)


def fit_spread(errors: HeldOutErrors, frame_count: int, group_count: float) -> Tensor:
    """Return the `Domains.spread` row (3,) of the narrowest intervals with the target coverage.

    Args:
        errors: Already divided by each image's width factor.
        frame_count: The number of distinct frames in `errors`. Few frames give a wider interval.
        group_count: The effective number of independent groups among them.
    """
    coverage = get_target_coverage(group_count)

    def scale_to_coverage(coefficients: tuple[float, ...]) -> tuple[float, Tensor]:
        width = compute_half_width(errors.normalized_depth, spread := errors.error.new_tensor(coefficients))
        factor = compute_weighted_quantile(errors.error / width, errors.weight, coverage)
        return float(factor * (width.mean(1) * errors.weight).sum()), factor * spread

    constant_width, constant = scale_to_coverage((1.0, 0.0, 0.0))
    if frame_count < MIN_FRAME_COUNT:
        from scipy.special import stdtrit

        pooled = (max(constant_width, 0.01) ** frame_count * PRIOR_HALF_WIDTH) ** (1 / (frame_count + 1))
        # As for a normal variance that is estimated from few samples, Student's t replaces the normal quantile.
        student_factor = stdtrit(frame_count, (1 + COVERAGE) / 2) / NORMAL_QUANTILE
        widened = min(student_factor * max(pooled, constant_width), MAX_HALF_WIDTH)
        return constant.new_tensor([max(widened, constant_width), 0, 0])
    candidates = map(scale_to_coverage, itertools.product([1.0], COEFFICIENT_GRID, COEFFICIENT_GRID))
    best_width, best = min(candidates, key=lambda candidate: candidate[0])
    return best if best_width < MAX_WIDTH_RATIO * constant_width else constant


def fit_unknown_focal_factor(
    known: HeldOutErrors, unknown: HeldOutErrors, spread: Tensor, distance_weight: Tensor
) -> float:
    """Return the `full_factor` that gives the `unknown` errors, with estimated focal lengths, the same coverage."""
    with_focal, without_focal = (x.error / compute_half_width(x.normalized_depth, spread) for x in (known, unknown))
    threshold = compute_weighted_quantile(with_focal, known.weight, COVERAGE)
    # The smallest `full_factor` that covers each pixel: the inverse of `compute_unknown_focal_factor`.
    excess = without_focal / threshold.clamp(min=1e-6) - MIN_UNKNOWN_FOCAL_FACTOR
    required = MIN_UNKNOWN_FOCAL_FACTOR + excess / distance_weight[:, None].clamp(min=1e-6)
    factor = compute_weighted_quantile(required, unknown.weight, COVERAGE)
    return float(factor.clamp(MIN_UNKNOWN_FOCAL_FACTOR, MAX_UNKNOWN_FOCAL_FACTOR))
