"""The size of a network's input."""

import math
from collections.abc import Sequence

from ...errors import DepthcalError

Size = int | Sequence[int]
"""A short side, which preserves the aspect ratio, or an exact (height, width)."""

MAX_SIDE = 4096
"""The longest side of an input. The cost of attention is quadratic in the area."""
MAX_ASPECT = 4
"""An image with a larger aspect ratio (KITTI's is 3.45) is scaled to a long side of this multiple of `size`."""


def validate_size(size: Size, multiple: int) -> int | list[int]:
    """Return `size` as a JSON value, if it is valid for a network whose input sides are multiples of `multiple`."""
    if isinstance(size, int):
        if multiple <= size <= MAX_SIDE // MAX_ASPECT:
            return size
    elif len(size) == 2 and all(side in range(multiple, MAX_SIDE + 1, multiple) for side in size):
        return [int(side) for side in size]
    raise DepthcalError(
        f"This backbone cannot take an input size of {size}. Give a short side from {multiple} to "
        f"{MAX_SIDE // MAX_ASPECT}, or a height and a width that are multiples of {multiple} up to {MAX_SIDE}."
    )


def compute_input_size(height: int, width: int, size: Size, multiple: int) -> tuple[int, int]:
    """Apply Depth Anything's rule: scale the short side to `size`, and round to multiples that are not below it.

    `exportable.ExportableBackbone` has the same rule in tensor operations.
    """
    if not isinstance(size, int):
        return size[0], size[1]
    short_side, long_side = sorted((height, width))
    if long_side > MAX_ASPECT * short_side:
        scale, min_count = MAX_ASPECT * size / long_side, 1
    else:
        scale, min_count = size / short_side, math.ceil(size / multiple)
    rows, columns = (max(round(scale * side / multiple), min_count) for side in (height, width))
    return rows * multiple, columns * multiple
