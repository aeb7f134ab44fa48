"""Transforms between the unconstrained parameters theta and (alpha, beta). Every tensor is (..., 2).

Metric depth is 1 / max(alpha * Y + beta, epsilon) for the relative inverse depth Y (Eq. 2).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..constants import EPSILON

MAX_ALPHA = 1e3
"""The paper's alpha_max, for Y with a mean of about 1. Its beta_min and beta_max are 0 and 1."""
MAX_SLOPE = 1.25
"""A slope above 1 gives a negative beta, which outdoor scenes need."""


class ParameterTransform(NamedTuple):
    constrain: Callable[[Tensor], Tensor]
    """Map theta to (alpha, beta)."""
    unconstrain: Callable[[Tensor], Tensor]
    """Map (alpha, beta) to theta, after clamping it to the range of `constrain`."""


def clamp_oracle(parameters: Tensor) -> Tensor:
    """Clamp (alpha, beta) to the ranges of section II-E."""
    alpha, beta = parameters.unbind(-1)
    return torch.stack([alpha.clamp(EPSILON, MAX_ALPHA), beta.clamp(0, 1)], -1)


def apply_softplus_sigmoid(theta: Tensor) -> Tensor:
    """Eq. 1: alpha = softplus(theta[0]) and beta = sigmoid(theta[1])."""
    alpha, beta = theta.unbind(-1)
    return torch.stack([softplus(alpha), beta.sigmoid()], -1)


def invert_softplus_sigmoid(parameters: Tensor) -> Tensor:
    alpha, beta = clamp_oracle(parameters).unbind(-1)
    return torch.stack([alpha + (-torch.expm1(-alpha)).log(), beta.logit(EPSILON)], -1)


def apply_log_scale_slope(theta: Tensor) -> Tensor:
    """Inverse depth is `scale * (1 + slope * (Y - 1))`, with scale = exp(theta[0]) and a sigmoid for the slope.

    For Y with mean 1, the two parameters then set the overall scale and the depth contrast independently.
    """
    log_scale, slope = theta.unbind(-1)
    slope = MAX_SLOPE * slope.sigmoid()
    return log_scale.exp()[..., None] * torch.stack([slope, 1 - slope], -1)


def invert_log_scale_slope(parameters: Tensor) -> Tensor:
    scale = parameters.sum(-1).clamp(min=1e-3)
    return torch.stack([scale.log(), (parameters[..., 0] / scale / MAX_SLOPE).logit(0.02)], -1)


def invert_exp(parameters: Tensor) -> Tensor:
    return parameters.clamp(min=EPSILON).log()


TRANSFORMS = {
    "paper": ParameterTransform(apply_softplus_sigmoid, invert_softplus_sigmoid),
    "exp": ParameterTransform(torch.exp, invert_exp),  # used by the RSA baseline
    "level": ParameterTransform(apply_log_scale_slope, invert_log_scale_slope),
}
"""By the value of `Recipe.mapping`."""
