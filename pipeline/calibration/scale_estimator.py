"""A linear estimate of the scale, which corrects the heads on images that are far from their training data."""

import torch
from torch import Tensor, nn

from .ridge import fit_ridge

RIDGE_PENALTY = 2e-4
BLEND_FRACTION, MAX_DISAGREEMENT_VARIANCE = 1 / 3, 0.3


class ScaleEstimator(nn.Module):
    """Predicts the log inverse depth at an image's mean Y, for a pinhole camera: depth is proportional to focal length.

    It returns NaN until it is fitted.
    """

    def __init__(self, embedding_width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Buffer(torch.zeros(embedding_width)), nn.Buffer(torch.tensor(torch.nan))

    def forward(self, embedding: Tensor, canonical_focal: Tensor) -> Tensor:
        return embedding @ self.weight + self.bias - canonical_focal.log()

    def fit_regression(
        self, embedding: Tensor, canonical_focal: Tensor, log_scale: Tensor, weight: Tensor, gain: Tensor
    ) -> None:
        """Fit to `log_scale` (N,). `weight` and `gain` are those of `fit_ridge`."""
        target = log_scale + canonical_focal.log()
        self.weight[:], self.bias[...] = fit_ridge(embedding, target, weight, gain, RIDGE_PENALTY)


def compute_blend_factor(disagreement: Tensor, distance_weight: Tensor) -> Tensor:
    """Return the (B,) factor of the heads' inverse depth.

    It moves the scale a fraction of the way to the linear estimate. The squared disagreement also stands for the
    variance v of the result, and a factor of exp(v) minimizes the expected relative error.

    Args:
        disagreement: The linear estimate minus the heads' log scale. NaN gives a factor of 1.
        distance_weight: The result of `uncertainty.compute_distance_weight`.
    """
    disagreement = torch.where(disagreement.isnan(), 0.0, disagreement)
    variance = disagreement.square().clamp(max=MAX_DISAGREEMENT_VARIANCE)
    return (distance_weight * (BLEND_FRACTION * disagreement + variance)).exp()
