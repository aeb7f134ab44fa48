"""The objective (Eq. 10) and its four terms. Each term is differentiable and returns one value per image.

A `batch` is a dict of `depthcal.load_dataset` items, from a `DataLoader` or from `CacheDataset.create_loader`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .. import kernels
from .model import Calibrator
from .recipes import Recipe
from .transforms import TRANSFORMS, clamp_oracle

TERM_NAMES = ("depth_loss", "envelope_loss", "radius_loss", "calibration_loss")


def compute_depth_loss(alpha: Tensor, beta: Tensor, batch: Mapping[str, Any], kind: str = "l1") -> Tensor:
    """L_depth (Eq. 11): the mean error of 1 / (alpha * Y + beta) over each image's valid pixels.

    Args:
        alpha, beta: (B,), applied to the backbone's raw Y.
        kind: "l1" for the absolute error in metres, or "relative" for that error divided by the ground truth.
    """
    if "pixels" in batch:
        pixels, index = batch["pixels"]
    else:
        pixels = kernels.Pixels.from_sketches(*(batch[key].contiguous() for key in ("y", "depth", "weight")))
        index = torch.arange(len(pixels), device=alpha.device)
    return kernels.compute_depth_loss(pixels, index, alpha, beta, kind)


def compute_envelope_loss(mu: Tensor, radius: Tensor, oracle_theta: Tensor) -> Tensor:
    """L_env (Eq. 5): a soft penalty for an unconstrained oracle outside mu +- radius. Arguments are (..., 2)."""
    return softplus((oracle_theta - mu).abs() - radius).sum(-1)


def compute_radius_loss(radius: Tensor) -> Tensor:
    """L_r: the L1 norm of the non-negative `radius` (..., 2), which keeps the envelope narrow."""
    return radius.sum(-1)


def compute_calibration_loss(parameters: Tensor, oracle: Tensor) -> Tensor:
    """L_cal: the L1 distance between the predicted (alpha, beta) and the clamped oracle, both (..., 2)."""
    return (parameters - oracle).abs().sum(-1)


def sum_loss_terms[Value: (float, Tensor)](terms: Mapping[str, Value], recipe: Recipe) -> Value:
    """Eq. 10: the sum of the terms in `TERM_NAMES`, weighted as in `recipe`."""
    return (
        terms["depth_loss"]
        + recipe.lambda_env * terms["envelope_loss"]
        + recipe.lambda_r * terms["radius_loss"]
        + recipe.lambda_cal * terms["calibration_loss"]
    )


def compute_objective(model: Calibrator, batch: Mapping[str, Any], backbone_index: int = 0) -> dict[str, Tensor]:
    """Run built-in heads on `batch`, and return Eq. 10 as "loss" together with its unweighted terms, each (B,)."""
    recipe, transform = model.recipe, TRANSFORMS[model.recipe.mapping]
    output = model(batch["features"], batch["text"], batch["focal"], backbone_index)
    oracle, zero = batch["oracle"] / output.units, torch.zeros_like(output.alpha)
    terms = {
        "depth_loss": compute_depth_loss(output.alpha, output.beta, batch, recipe.pixel_loss),
        "envelope_loss": zero,
        "radius_loss": zero,
        "calibration_loss": compute_calibration_loss(transform.constrain(output.theta), clamp_oracle(oracle)),
    }
    if recipe.envelope and recipe.language:
        terms["envelope_loss"] = compute_envelope_loss(output.mu, output.radius, transform.unconstrain(oracle))
        terms["radius_loss"] = compute_radius_loss(output.radius)
    return {"loss": sum_loss_terms(terms, recipe), **terms}
