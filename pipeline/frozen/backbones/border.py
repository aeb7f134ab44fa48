"""Detect a thin white or black border, such as NYUv2's. If it is not cropped, it biases the predicted scale."""

import torch
from torch import Tensor

WHITE_THRESHOLD = 225
"""The minimum value of every channel of a white pixel."""
BLACK_THRESHOLD = 30
"""The maximum value of every channel of a black pixel."""
MAX_WIDTH_DIVISOR = 30
"""A uniform region wider than the short side divided by this is image content, such as a wall or the sky."""


def find_border(pixels: Tensor) -> Tensor:
    """Return the margins to crop from RGB images (..., 3, H, W) in 0..255: int64 (..., 4), top, bottom, left, right.

    A margin is the run of lines that are over 90% white, plus one blurred line per 480 pixels of the short side.
    Black lines, as in BTS's export of NYUv2, count only if all four sides have them: one dark edge is often a shadow.
    """
    short_side = torch.sym_min(pixels.shape[-2], pixels.shape[-1])
    max_width = (short_side + MAX_WIDTH_DIVISOR - 1) // MAX_WIDTH_DIVISOR
    offsets = torch.arange(max_width)
    white_runs, black_runs = [], []
    for lines in (pixels, pixels.transpose(-2, -1)):
        for indices in (offsets, lines.shape[-2] - 1 - offsets):
            red, green, blue = lines[..., indices, :].unbind(-3)
            white_runs.append(_count_leading_lines(red.minimum(green).minimum(blue) >= WHITE_THRESHOLD))
            black_runs.append(_count_leading_lines(red.maximum(green).maximum(blue) <= BLACK_THRESHOLD))
    runs = torch.stack([torch.stack(white_runs, -1), torch.stack(black_runs, -1)])
    blur_width = (torch.full((), short_side) / 480).round().clamp(min=1).long()
    white, black = torch.where((runs > 0) & (runs < max_width), runs + blur_width, 0)
    return torch.where(black.amin(-1, keepdim=True) > 0, black, white)


def _count_leading_lines(mask: Tensor) -> Tensor:
    """Return the number of consecutive lines of `mask` (..., lines, length), from the first, that are over 90% true."""
    is_content = 10 * mask.sum(-1) <= 9 * mask.shape[-1]
    return (is_content.long().cumsum(-1) == 0).sum(-1)


def compute_geometry_features(margins: Tensor, height: int, width: int) -> dict[str, Tensor]:
    """Return the float32 (B, 1) features of images of one size with crop `margins` (B, 4).

    "trim" is the short side divided by its length after the crop, and "aspect" is `width / height`.
    """
    rows, columns = (torch.full((margins.shape[0], 1), side) for side in (height, width))
    row_trim = rows / (rows - margins[:, :2].sum(1, keepdim=True))
    column_trim = columns / (columns - margins[:, 2:].sum(1, keepdim=True))
    return {"trim": torch.where(rows <= columns, row_trim, column_trim), "aspect": columns / rows}
