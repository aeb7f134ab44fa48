"""Adapt trained heads to new frames, by Gaussian process regression on their errors.

The error of the log scale, and that of the log contrast, is modelled as the sum of three parts: a constant for the
camera, a linear function of the image's embedding, and noise. Their variances are chosen by marginal likelihood under a
prior, so few or inconsistent frames move the heads little, and many or consistent frames move them fully.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from ..constants import EPSILON
from .uncertainty import NORMAL_QUANTILE, compute_risk_factor, compute_weighted_quantile, get_target_coverage

VARIANCE_RANK = 64
"""The rank of the stored posterior covariance. The truncation can only widen an interval."""
PRIOR_DEVIATIONS = 0.07, 0.1, 0.22
"""The prior medians of the three parts' standard deviations, as fractions of the initial interval's half-width."""
PRIOR_LOG_DEVIATIONS = 1.2, 0.9, 0.4
"""The standard deviations of their logarithms."""
CONTRAST_PRIOR_RATIO = 0.6
SHAPE_PRIOR_RATIO = 0.65
"""The prior fraction of the initial half-width that no scale and shift can remove. It weighs as much as one frame."""
CONTRAST_PENALTY, FIT_ITERATIONS = 0.02, 12


def apply_correction(parameters: Tensor, level: Tensor, correction: Tensor) -> Tensor:
    """Return `parameters` (B, 2) with the inverse depth multiplied by exp(correction[:, 0]), and its deviation from
    the value at the mean Y, `level` (B,), also by exp(correction[:, 1])."""
    (alpha, beta), (scale, contrast) = parameters.unbind(1), correction.exp().unbind(1)
    return scale[:, None] * torch.stack([contrast * alpha, beta + (1 - contrast) * alpha * level], 1)


def fit_image_corrections(parameters: Tensor, level: Tensor, y: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """Minimize each image's absolute error of log depth, by iteratively reweighted Gauss-Newton steps.

    Args:
        parameters, level: As in `apply_correction`.
        y, depth: (B, P) relative inverse depth, and ground truth in metres.

    Returns:
        The (B, 2) corrections, and the (B, P) absolute errors that remain.
    """
    correction = torch.zeros_like(parameters)
    penalty = torch.diag(parameters.new_tensor([EPSILON, CONTRAST_PENALTY]))
    for iteration in range(FIT_ITERATIONS + 1):
        alpha, beta = apply_correction(parameters, level, correction).split(1, 1)
        mean_inverse = (alpha * level[:, None] + beta).clamp(min=EPSILON)
        inverse = torch.maximum(alpha * y + beta, 0.02 * mean_inverse)
        error = (inverse * depth).log()
        if iteration == 0:
            correction[:, 0] = -error.median(1).values
        elif iteration < FIT_ITERATIONS:
            jacobian = torch.stack([torch.ones_like(error), (1 - mean_inverse / inverse).clamp(min=-3)], 2)
            weighted = jacobian * (0.1 / error.abs().clamp(min=0.03) / y.shape[1])[..., None]
            gradient = (weighted * error[..., None]).sum(1) + correction @ penalty
            correction -= torch.linalg.solve(weighted.mT @ jacobian + penalty, gradient).clamp(-0.5, 0.5)
    return correction, error.abs()


class Variances(NamedTuple):
    constant: float
    linear: float
    noise: float


def select_variances(eigenvalues: Tensor, ones: Tensor, targets: Tensor, prior_scale: float) -> Variances:
    """Return the variances with the highest posterior density, on a grid.

    Args:
        eigenvalues: (N,) of the Gram matrix of the embeddings.
        ones, targets: (N,) a vector of ones and the errors, both in the basis of its eigenvectors.
        prior_scale: Multiplies `PRIOR_DEVIATIONS`.
    """
    steps = torch.linspace(-4, 4, 33, dtype=torch.float64)
    constant, linear, noise = (
        (prior_scale * median * (steps * log_deviation).exp()).square()
        for median, log_deviation in zip(PRIOR_DEVIATIONS, PRIOR_LOG_DEVIATIONS, strict=True)
    )
    diagonal = linear[:, None, None] * eigenvalues + noise[:, None]
    # The constant part is a rank-one update of `diagonal`: apply the Sherman-Morrison formula.
    ones_ones, ones_targets, targets_targets = ((x / diagonal).sum(2) for x in (ones**2, ones * targets, targets**2))
    update = 1 + constant[:, None, None] * ones_ones
    cost = targets_targets - constant[:, None, None] * ones_targets**2 / update + diagonal.log().sum(2) + update.log()
    cost += steps[:, None, None] ** 2 + steps[:, None] ** 2 + steps**2
    i, j, k = torch.unravel_index(cost.argmin(), cost.shape)
    return Variances(float(constant[i]), float(linear[j]), float(noise[k]))


class Adaptation(nn.Module):
    """Corrects the scale, the contrast and the interval of the heads that it was fitted to."""

    def __init__(self, embedding_width: int) -> None:
        super().__init__()
        self.mean, self.gain = nn.Buffer(torch.zeros(embedding_width)), nn.Buffer(torch.ones(embedding_width))
        self.weight = nn.Buffer(torch.zeros(embedding_width + 1, 2))
        self.variance_basis = nn.Buffer(torch.zeros(embedding_width + 1, VARIANCE_RANK))
        """The squared norm of an image's projection is how far the frames have reduced its squared half-width."""
        self.prior_half_width = nn.Buffer(torch.ones(()))
        """That of an image unrelated to the frames."""
        self.initial_half_width = nn.Buffer(torch.ones(()))
        """The initial heads' maximum over the frames. A larger one widens the adapted interval in proportion."""

    def _compute_inputs(self, embedding: Tensor) -> Tensor:
        return pad(normalize((embedding - self.mean) * self.gain, dim=1), (0, 1), value=1.0)

    def forward(self, embedding: Tensor, level: Tensor, parameters: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        """Return the adapted `parameters` (B, 2) and `spread` (B, 3), the second in the units of `Domains.spread`."""
        inputs = self._compute_inputs(embedding)
        squared_width = self.prior_half_width**2 - (inputs @ self.variance_basis).square().sum(1)
        half_width = squared_width.clamp(min=EPSILON).sqrt() * (spread.sum(1) / self.initial_half_width).clamp(min=1)
        risk_factor = compute_risk_factor(half_width, SHAPE_PRIOR_RATIO * half_width)
        return apply_correction(parameters, level, inputs @ self.weight) * risk_factor[:, None], pad(
            half_width[:, None], (0, 2)
        )

    def fit_posterior(self, embedding: Tensor, corrections: Tensor, errors: Tensor, half_width: Tensor) -> None:
        """Fit to N frames, after `mean` and `gain` have been set.

        Args:
            embedding: (N, D).
            corrections, errors: The results of `fit_image_corrections`.
            half_width: (N,) of the initial heads' intervals at the mean Y.
        """
        inputs, count, scale = self._compute_inputs(embedding).double(), len(embedding), float(half_width.median())
        eigenvalues, eigenvectors = torch.linalg.eigh(inputs[:, :-1] @ inputs[:, :-1].T)
        eigenvalues, ones, inputs = eigenvalues.clamp(min=0), eigenvectors.sum(0), eigenvectors.T @ inputs
        for column, prior_scale in (1, CONTRAST_PRIOR_RATIO * scale), (0, scale):  # the interval uses the last
            targets = eigenvectors.T @ corrections[:, column].double()
            variances = select_variances(eigenvalues, ones, targets, prior_scale)
            covariance = torch.diag(variances.linear * eigenvalues + variances.noise)
            covariance += variances.constant * ones.outer(ones)
            cross_covariance = torch.cat([variances.linear * inputs[:, :-1], variances.constant * inputs[:, -1:]], 1)
            self.weight[:, column] = cross_covariance.T @ torch.linalg.solve(covariance, targets)

        # The leading eigenvectors carry most of the explained variance. They are the last ones.
        rank, quantile = min(count, VARIANCE_RANK), NORMAL_QUANTILE * math.sqrt(1 + 2 / count)
        factor = torch.linalg.cholesky(covariance[-rank:, -rank:])
        basis = torch.linalg.solve_triangular(factor, cross_covariance[-rank:], upper=False)
        self.variance_basis[:, :rank] = quantile * basis.T
        shape_error = float(compute_weighted_quantile(errors, torch.ones(count), get_target_coverage(count)))
        shape_variance = (count * shape_error**2 + (SHAPE_PRIOR_RATIO * scale) ** 2) / (count + 1)
        self.prior_half_width.fill_(math.sqrt(shape_variance + quantile**2 * sum(variances)))
        self.initial_half_width.copy_(half_width.max())
