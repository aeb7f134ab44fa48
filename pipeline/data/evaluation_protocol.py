"""The crop and the depth range that select the pixels to score."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import DepthcalError
from .types import Depth

_SPARSE_FRACTION = 0.25
"""Below this fraction of valid pixels, compacting them is cheaper than processing the invalid ones."""


class Box(NamedTuple):
    """Rows top:bottom and columns left:right."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def translate_by(self, rows: int, columns: int) -> "Box":
        return Box(self.top + rows, self.bottom + rows, self.left + columns, self.right + columns)


def get_full_box(height: int, width: int) -> Box:
    return Box(0, height, 0, width)


def get_eigen_crop(height: int, width: int) -> Box:
    """Return NYUv2's test crop, whose pixel bounds are independent of the frame size."""
    return Box(min(45, height), min(471, height), min(41, width), min(601, width))


def get_garg_crop(height: int, width: int) -> Box:
    """Return the region of a driving frame that LiDAR covers."""
    return Box(int(0.40810811 * height), int(0.99189189 * height), int(0.03594771 * width), int(0.96405229 * width))


def _accept_image(image: str) -> bool:
    return True


@dataclass(frozen=True)
class EvaluationProtocol:
    """A pixel is scored if it lies in the box and min_depth < ground truth < max_depth, in metres."""

    name: str
    min_depth: float
    max_depth: float
    get_box: Callable[[int, int], Box] = get_full_box
    """Maps a frame's (height, width) to the scored box."""
    includes_image: Callable[[str], bool] = _accept_image
    """Whether the frame with this image path is scored."""

    def select_pixels(
        self, y: np.ndarray, depth: Depth, size: tuple[int, int], window: Box
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scored pixels of `y` and `depth.values`, which both cover `window` of a frame of `size`.

        The results are contiguous (P,) arrays of the input dtypes. Invalid depth is 0, or is removed from a sparse map.
        """
        box = self.get_box(int(size[0]), int(size[1]))
        top, bottom, left, right = window
        if box.top < top or box.bottom > bottom or box.left < left or box.right > right:
            raise DepthcalError(
                f"Protocol {self.name} scores pixels of a {size[0]}x{size[1]} frame outside the backbone's input. "
                "Choose another --protocol."
            )
        slices = box.translate_by(-top, -left).slices
        values = depth.values[slices]
        low, high = (round(float(metres * depth.per_metre), 9) for metres in (self.min_depth, self.max_depth))
        if values.dtype.kind == "u":  # integer bounds keep the comparison exact, and in 16 bits
            low, high = math.floor(low), math.ceil(high)
        valid = values > low
        valid &= values < high
        if np.count_nonzero(valid) < _SPARSE_FRACTION * valid.size:
            return y[slices][valid], values[valid]
        return y[slices].ravel(), (values * valid).ravel()
