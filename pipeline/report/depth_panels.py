"""Draw one test frame as a row of panels: image, ground truth, and each method's prediction and error, with legends."""

import io
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import maximum_filter

from ..data.protocols import Box, EvaluationProtocol
from ..errors import DepthcalError
from ..kernels import metric_depth
from ..store import CachedSplit
from ..visualization import NO_DEPTH, colorize_depth, compute_colour_range, render_legend

FIGURE_WIDTH = 1800
_GAP, _FONT_SIZE, _LEGEND_WIDTH = 6, 18, 864
_SPARSE_FRACTION, _DOT_SIZE = 0.5, 3
"""Ground truth that covers less than this fraction of the protocol's box is drawn as dots, this many pixels wide."""
_ERROR_COLOURS = colormaps["Blues"].with_extremes(bad=f"#{bytes(NO_DEPTH).hex()}")


class PanelMaps(NamedTuple):
    """Maps in metres at the size of a panel. Ground truth and errors are NaN where no pixel is scored."""

    ground_truth: np.ndarray
    predictions: dict[str, np.ndarray]
    errors: dict[str, np.ndarray]


def compute_panel_maps(
    split: CachedSplit,
    frame_index: int,
    protocol: EvaluationProtocol,
    calibrations: Mapping[str, tuple[float, float]],
    size: tuple[int, int],
) -> PanelMaps:
    """Return the maps of one frame at `size` (height, width), for each method's (alpha, beta) in `calibrations`.

    Resampling is nearest-neighbour, so each dot of sparse ground truth shows one measured pixel.
    """
    y, depth = split.read_maps(frame_index)
    image_size, window = split.sizes[frame_index], Box(*split.windows[frame_index])
    pixel_indices = np.arange(y.size, dtype=np.int32).reshape(y.shape)
    valid_indices, values = protocol.select_pixels(pixel_indices, depth, image_size, window)
    valid_indices, source_indices = valid_indices[values > 0], np.full(y.shape, -1, np.int32)
    source_indices.flat[valid_indices] = valid_indices
    # The maps cover the backbone's window, possibly at a lower resolution than the image.
    box_fraction = math.prod(protocol.get_box(*image_size).shape) / math.prod(window.shape)
    if len(valid_indices) < _SPARSE_FRACTION * box_fraction * y.size:
        source_indices = np.where(
            source_indices < 0,
            maximum_filter(source_indices, math.ceil(_DOT_SIZE * y.shape[1] / size[1])),
            source_indices,
        )
    grid = np.ix_(*(((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(size, y.shape, strict=True)))
    source_indices = source_indices[grid]
    ground_truth = np.where(source_indices < 0, np.nan, depth.values.ravel()[source_indices] / depth.per_metre)

    def predict_depths(pixels: np.ndarray) -> dict[str, np.ndarray]:
        inverse = torch.from_numpy(y.ravel()[pixels]).float()
        metres = {name: metric_depth(inverse, *torch.tensor(calibration)) for name, calibration in calibrations.items()}
        return {name: x.clamp(protocol.min_depth, protocol.max_depth).numpy() for name, x in metres.items()}

    return PanelMaps(
        ground_truth,
        predict_depths(pixel_indices[grid]),
        {name: np.abs(x - ground_truth) for name, x in predict_depths(source_indices).items()},
    )


def draw_frame(
    split: CachedSplit, frame_index: int, protocol: EvaluationProtocol, calibrations: Mapping[str, tuple[float, float]]
) -> bytes:
    """Return a JPEG in which the depth panels share one colour scale and the error panels share another."""
    height, width = Box(*split.windows[frame_index]).shape
    rows = 2 if width > 2 * height else 1
    columns = 2 * (1 + len(calibrations)) // rows
    panel_width = (FIGURE_WIDTH + _GAP) // columns - _GAP
    panel_height = int(np.clip(round(panel_width * height / width), 1, 2 * panel_width))
    maps = compute_panel_maps(split, frame_index, protocol, calibrations, (panel_height, panel_width))
    near, far = compute_colour_range(
        np.array([maps.ground_truth, *maps.predictions.values()])[:, np.isfinite(maps.ground_truth)]
    )
    errors = np.array(list(maps.errors.values()))
    max_error = (
        float(f"{max(np.percentile(errors[np.isfinite(errors)], 98), 0.01):.2g}") if np.isfinite(errors).any() else 1
    )

    panels = {
        "Image": _load_image_panel(split, frame_index, (panel_width, panel_height)),
        "Ground truth": colorize_depth(maps.ground_truth, near, far),
    }
    for name, metres in maps.predictions.items():
        panels |= {
            name: colorize_depth(metres, near, far),
            f"{name}: error": _colorize_error(maps.errors[name] / max_error),
        }
    title_height, depth_legend = _FONT_SIZE + 2 * _GAP, render_legend(_LEGEND_WIDTH, near, far)
    bottom = rows * (title_height + panel_height) + _GAP
    canvas = Image.new("RGB", (FIGURE_WIDTH, bottom + depth_legend.height), "white")
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(_FONT_SIZE)
    for panel_index, (title, panel) in enumerate(panels.items()):
        column, row = divmod(panel_index, rows)
        left, top = column * (panel_width + _GAP), row * (title_height + panel_height)
        draw.text((left, top + _GAP), title, "black", font)
        canvas.paste(panel, (left, top + title_height))

    canvas.paste(depth_legend, (0, bottom))
    length = _LEGEND_WIDTH - _FONT_SIZE
    left, top = FIGURE_WIDTH - length - 1, bottom + _FONT_SIZE // 3
    canvas.paste(_colorize_error(np.tile(np.linspace(0, 1, length), (_FONT_SIZE, 1))), (left, top))
    draw.rectangle((left, top, left + length, top + _FONT_SIZE), outline="grey")
    for fraction, anchor, text in (
        (0, "la", "error of 0 m"),
        (0.5, "ma", f"{max_error / 2:g} m"),
        (1, "ra", f"{max_error:g} m or more"),
    ):
        draw.text((left + fraction * length, top + _FONT_SIZE + _FONT_SIZE // 4), text, "black", font, anchor)
    canvas.save(file := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return file.getvalue()


def _colorize_error(fraction: np.ndarray) -> Image.Image:
    return Image.fromarray(_ERROR_COLOURS(fraction, bytes=True)).convert("RGB")


def _load_image_panel(split: CachedSplit, frame_index: int, size: tuple[int, int]) -> Image.Image:
    """Return the backbone's window of the image file, or a placeholder if the file cannot be read."""
    try:
        pixels = split.read_image(frame_index)[Box(*split.windows[frame_index]).slices]
    except DepthcalError:
        blank, font = Image.new("RGB", size, "gainsboro"), ImageFont.load_default(_FONT_SIZE)
        ImageDraw.Draw(blank).text((size[0] / 2, size[1] / 2), "The image file cannot be read", "black", font, "mm")
        return blank
    return Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
