"""Weighted ridge regression in closed form."""

import torch
from torch import Tensor


def fit_ridge(inputs: Tensor, target: Tensor, weight: Tensor, gain: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Return the coefficients (D,) and the intercept that predict `target` (N,) from `inputs` (N, D).

    Args:
        weight: (N,) sample weights.
        gain: (D,), which scales the centred inputs to a total variance near 1. `penalty` applies in those units.
    """
    weight = (weight / weight.sum()).float()
    root_weight = weight.sqrt()[:, None]
    design, response = (
        (inputs - weight @ inputs) * gain * root_weight,
        (target - weight @ target)[:, None] * root_weight,
    )
    is_dual = len(design) < design.shape[1]  # selects the smaller Gram matrix
    gram = design @ design.T if is_dual else design.T @ design
    gram.diagonal().add_(penalty * gram.trace().clamp(min=1.0))
    solution = torch.cholesky_solve(response if is_dual else design.T @ response, torch.linalg.cholesky(gram))
    coefficients = gain * (design.T @ solution if is_dual else solution)[:, 0]
    return coefficients, weight @ (target - inputs @ coefficients)
