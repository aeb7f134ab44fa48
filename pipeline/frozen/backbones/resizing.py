"""Crop and resize images for a network, and restore its output to the image size. Margins are `find_border`'s."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def crop_margins(pixels: Tensor, margins: Sequence[int]) -> Tensor:
    """Return a view of `pixels` (..., H, W) without the top, bottom, left and right `margins`."""
    top, bottom, left, right = margins
    return pixels[..., top : pixels.shape[-2] - bottom, left : pixels.shape[-1] - right]


def resize_input(pixels: Tensor, size: Sequence[int]) -> Tensor:
    """Resize uint8 images (B, 3, H, W) to `size` with antialiased bicubic interpolation. The result is uint8."""
    pixels = pixels.contiguous(memory_format=torch.channels_last)  # selects torch's vectorized CPU kernel
    if pixels.is_cpu:
        return F.interpolate(pixels, size, mode="bicubic", antialias=True)
    return F.interpolate(pixels.float(), size, mode="bicubic", antialias=True).round_().clamp_(0, 255).byte()


def resize_output(y: Tensor, margins: Sequence[int], image_size: Sequence[int]) -> Tensor:
    """Resize maps (B, h, w) of cropped images to (B, *image_size), replicating their edges over the `margins`."""
    top, bottom, left, right = margins
    y = F.interpolate(y[:, None], (image_size[0] - top - bottom, image_size[1] - left - right), mode="bicubic")
    return (F.pad(y, [left, right, top, bottom], mode="replicate") if any(margins) else y)[:, 0]
