"""Give another model's relative inverse depth the scale and shift of a metric prediction."""

import logging
import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from ..data.geometry import resize_map
from ..errors import DepthcalError
from ..store.external import compute_moments, fit_moments
from .affine_fit import fit_scale_shift
from .arrays import MapInput, convert_map
from .prediction import SKY_RATIO, Alignment, Prediction

log = logging.getLogger(__name__)

MIN_CORRELATION = 0.25
"""A map whose gradient correlation with the prediction is lower does not show the same image."""

_SAMPLE_SIDE = 256
_GRID_CELLS = 48
_FLIP_MARGIN = 0.15
_FLIP_AXES = {"mirrored": (1,), "upside down": (0,), "rotated by 180 degrees": (0, 1)}
_MIN_PIXEL_COUNT = 64
_MIN_SKY_FRACTION = 0.002


def align_relative_depth(
    prediction: Prediction, relative_depth: MapInput, *, backbone: str | None = None, match_moments: bool = False
) -> Prediction:
    """Return a prediction with the shape of `relative_depth` and the metric scale of `prediction`.

    Args:
        prediction: The heads' own prediction.
        relative_depth: (h, w) inverse depth of the whole image, at any resolution, scale and shift. Pixels that are
            not finite keep the depth of `prediction`.
        backbone: The source of the backbone that computed the map from this image. Such a map cannot be inverted or
            of another image, so a low correlation is logged and not refused.
        match_moments: Give the map the mean and standard deviation of the prediction's Y instead of fitting it.
            `extract` does this to external maps, so heads that were trained on them expect it.
    """
    relative = convert_map(relative_depth, "relative_depth")
    _check_orientation(relative.shape, prediction.relative.shape)
    relative = resize_map(np.where(np.isfinite(relative), relative, np.float32("nan")), prediction.relative.shape)
    step = math.ceil(max(relative.shape) / _SAMPLE_SIDE)
    sample, depth = relative[::step, ::step], prediction.depth[::step, ::step]
    is_valid = np.isfinite(sample) & ~prediction.out_of_range[::step, ::step]
    y = sample[is_valid].astype(np.float64)
    if len(y) < _MIN_PIXEL_COUNT or not np.ptp(y):
        raise DepthcalError(
            "The relative depth map is constant or not finite wherever the prediction is in range, so it cannot be "
            "aligned. Give the inverse depth that a model computed for this image."
        )
    map_grid, predicted_grid = (_compute_rank_grid(values, is_valid) for values in (sample, -depth))
    correlation = _correlate_gradients(map_grid, predicted_grid)
    if backbone is None:
        _check_match(correlation, map_grid, predicted_grid)
    elif correlation < MIN_CORRELATION:
        log.warning("%s disagrees with the heads' own backbone on an image (correlation %.2f).", backbone, correlation)

    is_missing = ~np.isfinite(relative) | np.isnan(prediction.relative)
    if match_moments:
        mean, std = compute_moments(prediction.relative[~is_missing])
        scale, shift = fit_moments(
            relative[~is_missing], prediction.alpha * mean + prediction.beta, prediction.alpha * std
        )
    else:
        scale, shift = fit_scale_shift(y, depth[is_valid])
    residual = float(np.median(np.abs(np.log(np.maximum(depth[is_valid] * (scale * y + shift), 1e-6)))))
    sky = _transfer_sky_mask(prediction.compute_sky_mask(), relative, step, y)
    relative[is_missing] = (1 / prediction.depth[is_missing] - shift) / scale  # NaN on letterbox bars
    alignment = Alignment(backbone or "relative_depth", scale, shift, correlation, residual)
    return replace(prediction, relative=relative, alpha=scale, beta=shift, sky=sky, alignment=alignment)


def _compute_rank_grid(values: np.ndarray, is_valid: np.ndarray) -> torch.Tensor:
    """Return the mean rank of the valid `values` in each cell of a square grid, NaN in cells that have none.

    Ranks make the comparison of two maps insensitive to outliers and to a nonlinear scale.
    """
    planes = np.stack([is_valid, is_valid]).astype(np.float32)
    planes[0, is_valid] = np.searchsorted(np.sort(values[is_valid]), values[is_valid])
    rank_sums, counts = F.adaptive_avg_pool2d(torch.from_numpy(planes), _GRID_CELLS)
    return rank_sums / counts


def _correlate_gradients(first: torch.Tensor, second: torch.Tensor) -> float:
    """Return the cosine similarity of two grids' gradients.

    Their values would not distinguish two scenes, because nearly every scene is nearer at the bottom.
    """
    grids = torch.stack([first, second])
    gradients = torch.cat([grids.diff(dim=axis).flatten(1) for axis in (1, 2)], dim=1)
    gradients = gradients[:, gradients.isfinite().all(0)]
    return float(F.cosine_similarity(gradients[0], gradients[1], dim=0))


def _transfer_sky_mask(sky: np.ndarray, relative: np.ndarray, step: int, scene_values: np.ndarray) -> np.ndarray:
    """Redraw the `sky` mask along the edges of `relative`, whose values outside the sky are `scene_values`."""
    sample = relative[::step, ::step]
    sky_values = sample[sky[::step, ::step] & np.isfinite(sample)]
    if len(sky_values) < _MIN_SKY_FRACTION * sample.size:
        return sky
    sky_level, far_level = np.median(sky_values), np.quantile(scene_values, 0.05)
    if sky_level > far_level:
        return sky
    threshold = sky_level + SKY_RATIO * (scene_values.mean() - sky_level)
    return (relative <= threshold) | (sky & ~(relative > far_level))


def _check_orientation(map_shape: tuple[int, ...], image_shape: tuple[int, ...]) -> None:
    """Refuse a portrait map for a landscape image and the reverse. Many models stretch to a square, which is valid."""
    if math.log(map_shape[1] / map_shape[0]) * math.log(image_shape[1] / image_shape[0]) < -0.01:
        raise DepthcalError(
            f"The relative depth map does not match the image: it is {map_shape[1]}x{map_shape[0]}, and the upright "
            f"image is {image_shape[1]}x{image_shape[0]}. Apply the photo's EXIF rotation before running the model."
        )


def _check_match(correlation: float, map_grid: torch.Tensor, predicted_grid: torch.Tensor) -> None:
    """Raise `DepthcalError` if the map is flipped, is depth instead of inverse depth, or shows another scene."""
    flips = {name: _correlate_gradients(map_grid.flip(axes), predicted_grid) for name, axes in _FLIP_AXES.items()}
    best_flip = max(flips, key=flips.__getitem__)
    if flips[best_flip] > max(abs(correlation), MIN_CORRELATION) + _FLIP_MARGIN:
        raise DepthcalError(
            f"The relative depth map does not match the image: it appears to be {best_flip} (correlation "
            f"{correlation:.2f} with the prediction, and {flips[best_flip]:.2f} when flipped). Give the map of the "
            "upright image."
        )
    if correlation <= -MIN_CORRELATION:
        raise DepthcalError(
            f"The relative depth map increases with distance (correlation {correlation:.2f} with the prediction). "
            "Give inverse depth, in which nearer is larger: 1 / depth."
        )
    if correlation < MIN_CORRELATION:
        raise DepthcalError(
            f"The relative depth map does not match the image (correlation {correlation:.2f} with the prediction; the "
            f"minimum is {MIN_CORRELATION}). Give the map of this image, upright and not cropped."
        )
