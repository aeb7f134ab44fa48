"""Argument validation shared by the depth kernels, which index memory without bounds checks."""

import torch
from torch import Tensor

from .pixel_batch import Pixels


def prepare_calibrations(pixels: Pixels, index: Tensor, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `index`, `alpha` and `beta` in the form that the backends take. Raise `ValueError` if they are invalid."""
    if index.ndim != 1 or not index.shape == alpha.shape == beta.shape:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (index, alpha, beta))
        raise ValueError(f"`index`, `alpha` and `beta` must all have shape (M,); got {shapes}.")
    if index.dtype not in (torch.int64, torch.int32):
        raise ValueError(f"`index` must have dtype int64 or int32; got {index.dtype}.")
    if not pixels.y.device == index.device == alpha.device == beta.device:
        devices = ", ".join(str(tensor.device) for tensor in (pixels.y, index, alpha, beta))
        raise ValueError(f"`pixels`, `index`, `alpha` and `beta` must be on one device; got {devices}.")
    return index.contiguous(), detach_as_float32(alpha), detach_as_float32(beta)


def detach_as_float32(tensor: Tensor) -> Tensor:
    """Return `tensor` as contiguous float32 outside autograd, copying only if necessary."""
    return (tensor.detach() if tensor.requires_grad else tensor).float().contiguous()
