"""Geometric and photometric augmentation of a batch, on the device that holds the frames."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MAX_ZOOM = 2.4


def sample_crops(
    rng: np.random.Generator, frames: Sequence[tuple[Tensor, Tensor]], size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Resample a random zoomed, rolled and flipped crop of each frame.

    Args:
        rng: The source of the crops.
        frames: Pairs of uint8 RGB (3, H, W) and depth (H, W).
        size: Height and width of the output.

    Returns:
        RGB (B, 3, h, w) in 0..1, and depth (B, h, w), which is 0 outside the frame.
    """
    count = len(frames)
    frame_extents = np.array([depth.shape[::-1] for _, depth in frames], float)
    zoom = np.where(rng.random(count) < 0.4, 1, MAX_ZOOM ** rng.random(count))
    crop_extents = size[::-1] * ((frame_extents / size[::-1]).min(1) / zoom)[:, None]
    roll = rng.normal(0, 0.1, count) * (rng.random(count) < 0.35) * min(size) / max(size)
    rotation = np.moveaxis(np.array([[np.cos(roll), -np.sin(roll)], [np.sin(roll), np.cos(roll)]]), 2, 0)
    linear = rotation * crop_extents[:, None, :] / frame_extents[:, :, None]
    linear[:, :, 0] *= rng.choice([-1, 1], (count, 1))
    offset = rng.uniform(-1, 1, (count, 2)) * (1 - crop_extents / frame_extents)
    matrices = torch.from_numpy(np.dstack([linear, offset])).float().to(frames[0][0].device, non_blocking=True)
    # Images are sampled at twice the size and averaged, which approximates the antialiased resize of inference.
    fine_grids, grids = (F.affine_grid(matrices, [count, 1, k * size[0], k * size[1]], False) for k in (2, 1))
    images, depths = [], []
    for (pixels, depth), fine_grid, grid in zip(frames, fine_grids.split(1), grids.split(1), strict=True):
        images.append(F.grid_sample(pixels[None].float(), fine_grid, "bilinear", "reflection", False))
        depths.append(F.grid_sample(depth[None, None], grid, "nearest", "zeros", False))
    return F.avg_pool2d(torch.cat(images), 2) / 255, torch.cat(depths)[:, 0]


def distort_colours(images: Tensor) -> Tensor:
    """Apply random blur, saturation, white balance, exposure, gamma and noise to RGB (B, 3, h, w) in 0..1."""

    def draw_factors(deviation: float, channel_count: int = 1) -> Tensor:
        return images.new_empty(len(images), channel_count, 1, 1).log_normal_(0, deviation)

    blurred = F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    images = images.lerp(blurred, (draw_factors(0.5) - 1).clamp(-0.5, 1))
    images = images.mean(1, keepdim=True).lerp(images, draw_factors(0.4))
    images = (images * draw_factors(0.07, 3) * draw_factors(0.2)).clamp(0, 1).pow(draw_factors(0.22))
    return images.add(torch.randn_like(images) * draw_factors(0.8), alpha=0.005).clamp(0, 1)
