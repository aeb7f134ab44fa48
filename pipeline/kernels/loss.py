"""The fused depth loss: Eq. 2 and Eq. 11 with their gradient, in one pass over the pixels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import backends
from .arguments import prepare_calibrations
from .pixel_batch import Pixels


def compute_depth_loss(pixels: Pixels, index: Tensor, alpha: Tensor, beta: Tensor, kind: str = "l1") -> Tensor:
    """Return the depth loss of image `index[m]` under `(alpha[m], beta[m])`, differentiable in `alpha` and `beta`.

    Args:
        pixels: The images' relative inverse depth and ground truth.
        index: (M,) image indices into `pixels`. An index may repeat.
        alpha: (M,) scales.
        beta: (M,) shifts, in 1 / metres.
        kind: "l1" is Eq. 11, in metres. "relative" is the mean of |prediction - ground truth| / ground truth.

    Returns:
        (M,) float32 losses. An image with no valid pixel has zero loss and zero gradient.
    """
    apply = torch.compiler.disable(_DepthLoss.apply) if torch.compiler.is_compiling() else _DepthLoss.apply
    return apply(pixels, index, alpha, beta, kind)


def depth_loss(
    pixels: Pixels, index: Tensor, alpha: Tensor, beta: Tensor, kind: str = "l1"
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses of `compute_depth_loss` and their derivatives by `alpha` and by `beta`, outside autograd."""
    if kind not in ("l1", "relative"):
        raise ValueError(f"`kind` must be 'l1' or 'relative'; got {kind!r}.")
    backend = backends.select_backend(pixels.y)
    calibrations = map(backend.from_tensor, prepare_calibrations(pixels, index, alpha, beta))
    return backend.to_tensor(backend.compute_loss_and_gradient(pixels, *calibrations, kind == "relative")).unbind()


class _DepthLoss(torch.autograd.Function):
    """The forward pass also computes the derivatives, so the backward pass reads no pixels."""

    @staticmethod
    def forward(context: Any, pixels: Pixels, index: Tensor, alpha: Tensor, beta: Tensor, kind: str) -> Tensor:
        loss, *context.derivatives = depth_loss(pixels, index, alpha, beta, kind)
        return loss.detach()  # not a view, so that callers may modify it in place

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        d_alpha, d_beta = context.derivatives
        return None, None, gradient * d_alpha, gradient * d_beta, None
