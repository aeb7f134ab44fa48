"""The decoder's loss. It is invariant to the scale of the output, which therefore stays relative."""

import torch
import torch.nn.functional as F
from torch import Tensor

LOG_OFFSET = 0.05
"""Added to inverse depth of mean 1 before the logarithm, so that the far range does not dominate."""
SKY_MARGIN, FOREGROUND_MARGIN = 0.1, 0.04
"""The normalised output is pushed below -SKY_MARGIN on sky, and above FOREGROUND_MARGIN elsewhere."""
OUTPUT_MEAN = 3.0


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the (B, 1, 1) mean of `values` (B, h, w) where `mask` is true; 0 for an empty mask."""
    return values.where(mask, 0).sum((1, 2), keepdim=True) / mask.sum((1, 2), keepdim=True).clamp(min=1)


def compute_aligned_error(y: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Return the (B, 1, 1) mean relative error of inverse depth after a least-squares fit of scale and shift."""
    weight = 1 / (target + LOG_OFFSET).square()
    total = compute_masked_mean(weight, mask).clamp(min=1e-6)
    y_centred, target_centred = (x - compute_masked_mean(weight * x, mask) / total for x in (y, target))
    covariance = compute_masked_mean(weight * y_centred * target_centred, mask).clamp(min=0)
    scale = (covariance + 1e-3) / (compute_masked_mean(weight * y_centred.square(), mask) + 1e-3)
    return compute_masked_mean((scale * y_centred - target_centred).abs() * weight.sqrt(), mask)


def compute_decoder_loss(output: Tensor, depth: Tensor, gradient_weight: Tensor) -> Tensor:
    """Return the mean loss of a batch.

    Args:
        output: The decoder's output before its final ReLU, (B, h, w).
        depth: Metres (B, h, w): 0 if unknown, infinite for sky, negative if only known not to be sky.
        gradient_weight: (B, 1, 1) weight of the multi-scale gradient term, which sharpens edges.
    """
    is_sky = depth.isinf()
    is_measured = (depth > 0) & ~is_sky
    has_depth = is_measured.sum((1, 2), keepdim=True) > 50
    target = depth.reciprocal().where(is_measured, 0)
    target = target / compute_masked_mean(target, is_measured).clamp(min=1e-6)
    level = compute_masked_mean(output.clamp(min=0.02), is_measured).where(has_depth, OUTPUT_MEAN)
    y = output / level

    log_ratio = ((y.relu() + LOG_OFFSET) / (target + LOG_OFFSET)).log()
    loss = 0.6 * compute_masked_mean((log_ratio - compute_masked_mean(log_ratio, is_measured)).abs(), is_measured)
    loss = loss + 0.6 * compute_aligned_error(y.relu(), target, is_measured)
    loss = loss + 0.01 * (level / OUTPUT_MEAN).log().square()

    residual, is_known = ((y.relu() + 0.25) / (target + 0.25)).log(), is_measured | is_sky
    for stride in (1, 3, 9):
        sampled, mask = residual[:, ::stride, ::stride], is_known[:, ::stride, ::stride]
        for values, valid in ((sampled, mask), (sampled.mT, mask.mT)):
            loss = loss + gradient_weight * compute_masked_mean(values.diff().abs(), valid[..., 1:] & valid[..., :-1])

    violation = torch.where(is_sky, F.relu(y + SKY_MARGIN), F.relu(FOREGROUND_MARGIN - y) * (depth != 0))
    return (loss * has_depth).mean() + 2 * violation.mean()
