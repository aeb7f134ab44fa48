"""The fused depth metrics: all of `COLUMNS` in one pass over the pixels."""

from torch import Tensor

from . import backends
from .arguments import detach_as_float32, prepare_calibrations
from .pixel_batch import Pixels


def depth_metrics(
    pixels: Pixels,
    index: Tensor,
    alpha: Tensor,
    beta: Tensor,
    min_depth: float,
    max_depth: float,
    spread: Tensor | None = None,
) -> Tensor:
    """Return the metrics of image `index[m]` under `(alpha[m], beta[m])`.

    Args:
        pixels: The images' relative inverse depth and ground truth.
        index: (M,) image indices into `pixels`. An index may repeat.
        alpha: (M,) scales.
        beta: (M,) shifts, in 1 / metres.
        min_depth: Lower clamp of the prediction, in metres.
        max_depth: Upper clamp of the prediction, in metres.
        spread: (M, 3) prediction-interval coefficients, as `compute_half_width` takes them. Where it is None or NaN,
            `coverage` and `log_width` are NaN.

    Returns:
        (M, 10) float64 `COLUMNS`. An image with no valid pixel has NaN in every column but `valid_pixels`.
    """
    backend = backends.select_backend(pixels.y)
    calibrations = map(backend.from_tensor, prepare_calibrations(pixels, index, alpha, beta))
    if spread is not None:
        if spread.shape != (len(index), 3) or spread.device != index.device:
            raise ValueError(
                f"`spread` must have shape ({len(index)}, 3) on {index.device}; "
                f"got {tuple(spread.shape)} on {spread.device}."
            )
        spread = backend.from_tensor(detach_as_float32(spread))
    return backend.to_tensor(backend.compute_metrics(pixels, *calibrations, float(min_depth), float(max_depth), spread))
