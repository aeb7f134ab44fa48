"""Quantities that are computed from the training frames without gradient descent."""

import torch
from torch import Tensor

from ..calibration.camera import compute_canonical_factor
from ..calibration.domains import NOVELTY_FEATURE, Domains
from ..calibration.mlp import compute_inverse_std
from ..calibration.recipes import Recipe
from ..constants import EPSILON
from ..kernels import depth_loss
from .examples import Examples, subsample_indices
from .sampling import compute_frame_weights, select_representative_rows

MAX_SAMPLE_FRAMES = 4096
"""The number of frames that a statistic is estimated from."""
VIEW_WEIGHT = 0.25
"""In the focal length regression, views weigh this fraction of whole frames: most photos are not zoomed."""
MIN_RELATIVE_INVERSE_DEPTH = 0.05
DISTANCE_FRAMES, DISTANCE_QUANTILE, DISTANCE_MARGIN = 1024, 0.98, 1.2
"""The out-of-distribution threshold is the margin times this quantile of the distances of this many frames."""


def compute_domain_statistics(examples: Examples, prototype_count: int = 0) -> Domains:
    """Return `Domains` with the statistics of each data set. See also `fit_image_statistics`."""
    features, training, embeddings = examples.features, examples.training, examples.features[NOVELTY_FEATURE]
    domains = Domains(len(examples.backbone), embeddings.shape[1], prototype_count).to(training.device)
    domains.backbone.copy_(examples.backbone)
    for k in range(len(examples.backbone)):
        frames = subsample_indices(examples.filter_by_domain(training, k), MAX_SAMPLE_FRAMES)
        domains.y_scale[k] = features["level"][examples.filter_by_backbone(training, k)].median().clamp(min=EPSILON)
        domains.focal[k], domains.trim[k] = examples.focal[frames].nanmedian(), features["trim"][frames].median()
        domains.mean[k], domains.inverse_std[k] = embeddings[frames].mean(0), compute_inverse_std(embeddings[frames])
        samples = (subsample_indices(part, DISTANCE_FRAMES) for part in (frames, examples.get_held_out_frames(k)))
        quantiles = (domains.compute_distances(embeddings[part])[:, k].quantile(DISTANCE_QUANTILE) for part in samples)
        domains.distance_threshold[k] = DISTANCE_MARGIN * max(1.0, *map(float, quantiles))
    return domains


def fit_image_statistics(domains: Domains, examples: Examples, recipe: Recipe) -> None:
    """Fit `domains.support` and the two linear estimators to the images that `recipe` trains on."""
    assert domains.support is not None
    rows = select_representative_rows(examples, recipe, MAX_SAMPLE_FRAMES)
    features = {name: x[rows] for name, x in examples.features.items()}
    domains.support.fit_embeddings(embedding := features[NOVELTY_FEATURE])
    if recipe.has_camera_model:
        weight = compute_frame_weights(examples, rows, recipe.balance)
        is_view, focal, gain = examples.parent[rows] != rows, examples.focal[rows], domains.support.gain
        weight[is_view] *= weight[~is_view].sum() / weight[is_view].sum()
        focal_weight = torch.where(is_view, VIEW_WEIGHT * weight, weight)
        domains.focal_estimator.fit_regression(embedding, compute_canonical_factor(features), focal, focal_weight, gain)
        canonical_focal, log_scale = domains.get_canonical_focal(features, focal), compute_log_scales(examples, rows)
        domains.scale_estimator.fit_regression(embedding, canonical_focal, log_scale, weight, gain)


def compute_log_scales(examples: Examples, rows: Tensor) -> Tensor:
    """Return each row's log inverse depth at its mean Y, by least squares in log depth.

    All rows share the oracle's median contrast, which is more robust than each row's own oracle.
    """
    level, (alpha, beta) = (
        examples.features["level"][rows].clamp(min=EPSILON),
        examples.oracle[rows].float().split(1, 1),
    )
    slope = (alpha * level / (alpha * level + beta).clamp(min=EPSILON)).median().clamp(0, 1)
    y, depth, weight = examples.get_sketch_planes(rows)
    shape = (1 + slope * (y / level - 1)).clamp(min=MIN_RELATIVE_INVERSE_DEPTH)
    return -(weight * (depth * shape).clamp(min=EPSILON).log()).sum(1)


def fit_global(examples: Examples, frames: Tensor) -> tuple[float, float]:
    """Return the constant (alpha, beta) that minimizes L_depth over the sketches of `frames`."""
    from scipy.optimize import minimize

    frames = subsample_indices(frames, MAX_SAMPLE_FRAMES)
    level = float(examples.features["level"][frames].median().clamp(min=EPSILON))
    _, depth, weight = examples.get_sketch_planes(frames)
    inverse_depth = 1 / float((depth * weight).sum(1).median())

    def denormalize_point(point: tuple[float, float]) -> tuple[float, float]:
        return float(point[0]) * inverse_depth / level, float(point[1]) * inverse_depth

    def compute_loss(point: tuple[float, float]) -> float:
        alpha, beta = (torch.full(frames.shape, value, device=frames.device) for value in denormalize_point(point))
        return float(depth_loss(examples.sketches, frames, alpha, beta)[0].mean()) * inverse_depth

    return denormalize_point(minimize(compute_loss, (0.5, 0.5), method="Nelder-Mead", options={"fatol": 1e-6}).x)
