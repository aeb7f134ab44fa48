"""The camera model: depth is predicted for a canonical camera, and rescaled by a power of the focal length."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .ridge import fit_ridge

RIDGE_PENALTY = 2e-5
"""For the focal length regression, whose inputs have a total variance near 1."""
MAX_LOG_DEVIATION = 0.3
"""An estimate stays within this distance, in log focal length, of the range of the training data."""


def compute_canonical_factor(features: Mapping[str, Tensor]) -> Tensor:
    """Return (B,): the factor from a focal length in short sides to one in units of sqrt(height * width).

    The second unit is the same in portrait and landscape orientation. It excludes a border that the backbone trimmed.
    """
    aspect = features["aspect"][:, 0]
    return features["trim"][:, 0] * torch.minimum(aspect, 1 / aspect).sqrt()


class FocalEstimator(nn.Module):
    """A linear regression from an image's embedding and elongation to its log canonical focal length.

    It returns NaN if no training frame had a focal length.
    """

    def __init__(self, embedding_width: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.zeros(embedding_width + 1))
        self.bias = nn.Buffer(torch.tensor(torch.nan))
        self.log_range = nn.Buffer(torch.zeros(2))

    def forward(self, embedding: Tensor, features: Mapping[str, Tensor]) -> Tensor:
        """Return the (B,) estimated focal lengths, in short sides."""
        factor = compute_canonical_factor(features)
        log_focal = embedding @ self.weight[:-1] + factor.log() * self.weight[-1] + self.bias
        return log_focal.clamp(self.log_range[0], self.log_range[1]).exp() / factor

    def fit_regression(self, embedding: Tensor, factor: Tensor, focal: Tensor, weight: Tensor, gain: Tensor) -> None:
        """Fit a weighted ridge regression to the rows whose `focal` is not NaN.

        Args:
            embedding: (N, D).
            factor, focal, weight: (N,) `compute_canonical_factor`, focal lengths in short sides, and sample weights.
            gain: (D,), which scales the centred embedding to a total variance near 1.
        """
        if not (is_known := focal.isfinite()).any():
            return
        inputs = torch.column_stack([embedding, factor.log()])[is_known]
        target, gain = (focal * factor)[is_known].log(), pad(gain, (0, 1), value=1.0)
        self.weight[:], self.bias[...] = fit_ridge(inputs, target, weight[is_known], gain, RIDGE_PENALTY)
        self.log_range.copy_(torch.stack([target.min() - MAX_LOG_DEVIATION, target.max() + MAX_LOG_DEVIATION]))
