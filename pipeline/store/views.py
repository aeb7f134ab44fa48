"""The geometry of views: seeded crops, zooms and flips of a frame."""

import math
from dataclasses import dataclass

import numpy as np

from ..data import Box, Camera

REVISION = 1
"""Part of every view's key. Increment it when the same frame and view index give a different view."""
MAX_ASPECT_RATIO = 16 / 9
MAX_ZOOM = 2.2
NO_ZOOM_PROBABILITY = 0.4
"""The fraction of views that are the largest crop of their aspect ratio."""
MIN_RELATIVE_DENSITY = 0.25
"""A view is redrawn if its density of valid pixels is below this fraction of the frame's."""
MAX_ATTEMPTS = 16


@dataclass(frozen=True)
class View:
    """A crop in image pixels, mirrored left to right if `flipped`. It is not resized, so it keeps the focal length."""

    box: Box
    flipped: bool

    def crop_image(self, image: np.ndarray) -> np.ndarray:
        crop = image[self.box.slices]
        return crop[:, ::-1] if self.flipped else crop

    def transform_camera(self, camera: Camera, image_size: tuple[int, int]) -> Camera:
        """Return the view's intrinsics. Pixel centres are integers; an unknown principal point is the image centre."""
        height, width = image_size
        cx = ((width - 1) / 2 if camera.cx is None else camera.cx) - self.box.left
        cy = ((height - 1) / 2 if camera.cy is None else camera.cy) - self.box.top
        return Camera(camera.fx, camera.fy, self.box.shape[1] - 1 - cx if self.flipped else cx, cy)


def sample_view(generator: np.random.Generator, region: Box) -> View:
    """Draw a view inside `region`, with log-uniform aspect ratio and zoom, and a uniform position."""
    aspect_draw, no_zoom_draw, zoom_draw, row_draw, column_draw, flip_draw = generator.random(6).tolist()
    aspect_ratio = MAX_ASPECT_RATIO ** (2 * aspect_draw - 1)
    zoom = 1.0 if no_zoom_draw < NO_ZOOM_PROBABILITY else MAX_ZOOM**zoom_draw
    region_height, region_width = region.shape
    exact_height = min(region_height, region_width / aspect_ratio) / zoom
    height, width = max(round(exact_height), 1), max(round(exact_height * aspect_ratio), 1)
    top = region.top + int(row_draw * (region_height - height + 1))
    left = region.left + int(column_draw * (region_width - width + 1))
    return View(Box(top, top + height, left, left + width), flip_draw < 0.5)


def select_view(image_hash: str, view_index: int, region: Box, window: Box, valid: np.ndarray) -> View:
    """Return view number `view_index` of an image: the first draw with enough valid pixels, or else the densest.

    Args:
        image_hash: The hexadecimal hash of the image's pixels, which seeds the draws.
        view_index: The view's number among the image's views.
        region: The part of the image that views may cover.
        window: The part of the image that `valid` covers.
        valid: A bool mask of the pixels with ground truth, at any resolution.
    """
    generator = np.random.default_rng([int(image_hash, 16), view_index])
    min_density = MIN_RELATIVE_DENSITY * np.count_nonzero(valid) / valid.size
    candidates = []
    for _ in range(MAX_ATTEMPTS):
        view = sample_view(generator, region)
        view_valid = valid[map_to_grid(view.box, window, valid.shape)[0]]
        density = np.count_nonzero(view_valid) / max(view_valid.size, 1)
        if density >= min_density:
            return view
        candidates.append((density, view))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def map_to_grid(box: Box, window: Box, grid_shape: tuple[int, ...]) -> tuple[tuple[slice, ...], tuple[np.ndarray, ...]]:
    """Match the pixels of `box` to a grid of `grid_shape` that covers `window`, such as a low-resolution depth map.

    Returns:
        The slices of the grid cells whose centres are in `box`, and the index of the pixel of `box` under each centre.
    """
    slices, pixel_indices = [], []
    for axis, origin, length, cell_count in zip(box.slices, window[::2], window.shape, grid_shape, strict=True):
        start, stop, cell_size = axis.start - origin, axis.stop - origin, length / cell_count
        first_cell, end_cell = (math.ceil(edge / cell_size - 0.5) for edge in (start, stop))
        centres = (np.arange(first_cell, end_cell) + 0.5) * cell_size
        slices.append(slice(first_cell, end_cell))
        pixel_indices.append((centres.astype(np.intp) - start).clip(0, stop - start - 1))
    return tuple(slices), np.ix_(*pixel_indices)
