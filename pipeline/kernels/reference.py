"""The definition of each kernel in plain torch, and the backend of devices that have no compiled one.

Backends take contiguous arguments that the public functions have validated, converted by the backend's `from_tensor`.
"""

import torch
from torch import Tensor

from ..constants import EPSILON
from .pixel_batch import Pixels

METRICS = ("abs_rel", "rmse", "rmse_log", "log10", "delta1", "delta2", "delta3")
COLUMNS = (*METRICS, "coverage", "log_width", "valid_pixels")
DELTAS = 1.25, 1.25**2, 1.25**3
LOG10_E = 0.4342944819032518
BETA1, BETA2, ADAM_EPSILON = 0.9, 0.999, 1e-8


def from_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` as the backend's array type, sharing its memory."""
    return tensor


def to_tensor(array: Tensor) -> Tensor:
    """Invert `from_tensor`."""
    return array


def metric_depth(y: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """Eq. 2: return depth in metres from the relative inverse depth `y`. The arguments broadcast."""
    return 1 / (alpha * y + beta).clamp(min=EPSILON)


def compute_half_width(depth: Tensor, spread: Tensor) -> Tensor:
    """Return the half-width, in log depth, of the interval around `depth` metres. `spread[..., k]` broadcasts."""
    return spread[..., 0] + spread[..., 1] * depth + spread[..., 2] / depth


def compute_inverse_range(min_depth: float, max_depth: float) -> tuple[float, float]:
    """Return bounds on alpha * Y + beta that combine the clamp of Eq. 2 with the clamp to [min_depth, max_depth]."""
    return max(1 / max_depth, EPSILON), 1 / max(min_depth, EPSILON)


def compute_loss_and_gradient(pixels: Pixels, index: Tensor, alpha: Tensor, beta: Tensor, relative: bool) -> Tensor:
    """Return (3, M): Eq. 11 and its derivatives by `alpha` and `beta`, in the dtype of `alpha`.

    With z = alpha Y + beta, D = 1 / z and ground truth T, d|D - T| / dz is sign(T - D) D^2, or 0 where z is clamped.
    The relative loss divides both by T.
    """
    y, truth, weight = _gather_padded(pixels, index, alpha.dtype)
    depth = metric_depth(y, alpha[:, None], beta[:, None])
    residual = truth - depth
    slope = residual.sign() * depth**2 * (alpha[:, None] * y + beta[:, None] >= EPSILON)
    total, weight = weight.sum(1), weight / truth if relative else weight
    sums = torch.stack([(weight * term).sum(1) for term in (residual.abs(), slope * y, slope)])
    return sums / total.where(total > 0, 1)


def compute_metrics(
    pixels: Pixels,
    index: Tensor,
    alpha: Tensor,
    beta: Tensor,
    min_depth: float,
    max_depth: float,
    spread: Tensor | None,
) -> Tensor:
    """Return (M, 10) float64 `COLUMNS`."""
    y, truth, weight = _gather_padded(pixels, index, alpha.dtype)
    depth = metric_depth(y, alpha[:, None], beta[:, None]).clamp(min_depth, max_depth)
    error, log_error = (depth - truth).abs(), (depth / truth).log().abs()
    ratio = torch.maximum(depth / truth, truth / depth)
    half_width = torch.nan if spread is None else compute_half_width(depth, spread[:, None])
    terms = error / truth, error**2, log_error**2, log_error * LOG10_E, *(ratio < delta for delta in DELTAS)
    sums = torch.stack([(weight * term).sum(1) for term in (*terms, log_error <= half_width, 2 * half_width, 1)], 1)
    return normalize_metric_sums((sums.cpu() if sums.is_mps else sums).double())  # MPS has no float64


def normalize_metric_sums(sums: Tensor) -> Tensor:
    """Convert (M, 10) weighted sums of the per-pixel terms to `COLUMNS`, in place."""
    sums[:, :9] /= sums[:, 9:]
    sums[:, 1:3].sqrt_()
    sums[:, 7].masked_fill_(sums[:, 8].isnan(), torch.nan)
    return sums


def apply_linear(weight: Tensor, bias: Tensor, x: Tensor, relu: bool) -> Tensor:
    """Return `x @ weight + bias`, followed by a ReLU if `relu`."""
    y = torch.baddbmm(bias[:, None], x, weight)
    return y.relu_() if relu else y


def update_linear(
    weight: Tensor, bias: Tensor, moments: Tensor, x: Tensor, dy: Tensor, hyper: Tensor, need_dx: bool, relu: bool
) -> Tensor:
    """Apply one AdamW step with `hyper` (G, 4) in place. Return dx, which is empty unless `need_dx`.

    If `relu`, `x` is the output of a ReLU, and dx is the gradient by that ReLU's input.
    """
    dx = (dy @ weight.mT) * (x > 0 if relu else 1) if need_dx else x.new_empty(0)
    gradient = torch.cat([x.mT @ dy, dy.sum(1, keepdim=True)], dim=1)
    rate, decay, correction1, correction2 = hyper.T[:, :, None, None]
    mean = moments[0].lerp_(gradient, 1 - BETA1)
    square = moments[1].lerp_(gradient.square(), 1 - BETA2)
    step = rate / correction1 * mean / ((square / correction2).sqrt() + ADAM_EPSILON)
    weight.mul_(1 - rate * decay).sub_(step[:, :-1])
    bias[:, None].mul_(1 - rate * decay).sub_(step[:, -1:])
    return dx


def _gather_padded(pixels: Pixels, index: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return Y, the ground truth in metres and the weights, each (M, longest). Invalid pixels have weight 0."""
    offset = torch.arange(pixels.longest, device=index.device)
    in_image = offset < pixels.count[index, None]
    position = (pixels.start[index, None] + offset) * in_image
    if pixels.depth.is_floating_point():
        depth = pixels.depth[position]
    else:  # not every device can index uint16
        depth = pixels.depth.view(torch.int16)[position].int() & 0xFFFF
    valid = in_image & (depth > 0)
    truth = depth.to(dtype) / pixels.per_metre[index, None]
    weight = valid if pixels.weight is None else valid * pixels.weight[position]
    return pixels.y[position].to(dtype).where(valid, 0), truth.where(valid, 1), weight.to(dtype)
