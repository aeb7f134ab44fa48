"""Sharpen the blurred depth steps of a low-resolution decoder, and move them to the image's colour edges."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

FILTER_OFFSETS = 5, 2
"""In pixels. Each gives one 3-tap pass per axis, so the window's radius is their sum."""
COLOR_SCALE = 0.4
"""A neighbour's weight is exp(-d / COLOR_SCALE), for the L1 distance d between two normalised colours."""
RELATIVE_STEP_RANGE = 0.03, 0.1
"""Sharpening starts, and is complete, at these ranges of Y in the window, relative to its near side."""
CONCENTRATION_RANGE = 0.6, 0.8
"""The same for the window's range over that of a window twice as wide. That is 0.5 on a plane, and 1 at a step."""
SKY_RANGE = 0.0, 0.1
"""The same for the window's minimum over the mean Y. The sky, where Y is 0, therefore keeps its outline."""
TINY = 1e-6


def sharpen_edges(y: Tensor, pixels: Tensor) -> Tensor:
    """Return non-negative `y` (B, h, w) with steeper steps, given the normalised image `pixels` (B, 3, h, w).

    A joint bilateral filter assigns each pixel to the near or the far side of its window, and a sigmoid then moves it
    towards that side's value. Planes are unchanged, and no value leaves the range of its window.
    """
    y, pixels = y[:, None], pixels.contiguous()
    filtered, high, low = y, y, y
    for offset in FILTER_OFFSETS:
        for axis in 2, 3:
            filtered = _filter_by_color(filtered, pixels, offset, axis)
        high, low = _reduce_window(high, offset, torch.maximum), _reduce_window(low, offset, torch.minimum)
    radius, step, level = sum(FILTER_OFFSETS), high - low, y.mean((2, 3), keepdim=True) + TINY
    wide_step = _reduce_window(high, radius, torch.maximum) - _reduce_window(low, radius, torch.minimum)
    strength = (
        _map_to_unit_range(step / (high + level / 4), RELATIVE_STEP_RANGE)
        * _map_to_unit_range(step / (wide_step + TINY), CONCENTRATION_RANGE)
        * _map_to_unit_range(low / level, SKY_RANGE)
    )
    position = ((filtered - low) / (step + TINY)).clamp(0, 1)
    near_weight, far_weight = position**3, (1 - position) ** 3
    return (y + strength * (low + step * near_weight / (near_weight + far_weight) - y))[:, 0]


def _get_neighbours(x: Tensor, offset: int, axis: int) -> tuple[Tensor, Tensor]:
    """Return `x` (B, C, h, w) shifted by -`offset` and by `offset` along `axis`, with its border replicated."""
    padded = F.pad(x, [0, 0, offset, offset] if axis == 2 else [offset, offset, 0, 0], mode="replicate")
    return padded.narrow(axis, 0, x.shape[axis]), padded.narrow(axis, 2 * offset, x.shape[axis])


def _filter_by_color(y: Tensor, pixels: Tensor, offset: int, axis: int) -> Tensor:
    before, after = (
        ((neighbour - pixels).abs().sum(1, keepdim=True) / -COLOR_SCALE).exp()
        for neighbour in _get_neighbours(pixels, offset, axis)
    )
    y_before, y_after = _get_neighbours(y, offset, axis)
    return (y + before * y_before + after * y_after) / (1 + before + after)


def _reduce_window(x: Tensor, offset: int, reduce: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    for axis in 2, 3:
        x = reduce(x, reduce(*_get_neighbours(x, offset, axis)))
    return x


def _map_to_unit_range(x: Tensor, limits: tuple[float, float]) -> Tensor:
    return ((x - limits[0]) / (limits[1] - limits[0])).clamp(0, 1)
