"""Depth as colour, with a legend in metres. Near is bright and far is dark, evenly in log depth."""

import math
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

NO_DEPTH = (128, 128, 128)
"""The colour of a pixel that is NaN, infinite or not positive."""

_COLOUR_STOPS = np.array([(255, 246, 170), (252, 176, 64), (226, 88, 76), (150, 44, 128), (66, 36, 130), (10, 14, 52)])
_LEVEL_COUNT = 255
_STOP_LEVELS = np.linspace(0, _LEVEL_COUNT - 1, len(_COLOUR_STOPS))
_RAMP = np.stack([np.interp(np.arange(_LEVEL_COUNT), _STOP_LEVELS, channel) for channel in _COLOUR_STOPS.T], axis=1)
_PALETTE = np.vstack([_RAMP.round(), NO_DEPTH]).astype(np.uint8)
_SAMPLE_COUNT = 65_536
_MIN_RANGE_RATIO = 1.2


def compute_colour_range(depth: np.ndarray) -> tuple[float, float]:
    """Return the (near, far) colour limits for `depth`: its 1st and 99th percentiles, at least 20% apart."""
    sample = depth.ravel()[:: depth.size // _SAMPLE_COUNT | 1]
    sample = sample[np.isfinite(sample) & (sample > 0)]
    if not sample.size:
        return 1.0, 10.0
    near, far = (float(value) for value in np.percentile(sample, [1, 99]))
    margin = math.sqrt(max(1.0, _MIN_RANGE_RATIO * near / far))
    return near / margin, far * margin


def colorize_depth(depth: np.ndarray, near: float, far: float) -> Image.Image:
    """Return an RGB image of (H, W) `depth` in metres, clipped to the range `near` to `far`."""
    level = np.log(np.clip(depth, near, far, dtype=np.float32) / near) * ((_LEVEL_COUNT - 1) / math.log(far / near))
    is_valid = np.isfinite(depth) & (depth > 0)
    image = Image.fromarray(np.where(is_valid, level + 0.5, _LEVEL_COUNT).astype(np.uint8))
    image.putpalette(_PALETTE.tobytes())
    return image.convert("RGB")


@lru_cache(maxsize=4)
def render_legend(width: int, near: float, far: float) -> Image.Image:
    """Return a colour bar `width` pixels wide with ticks in metres. The result is cached: do not modify it."""
    font_size = max(11, width // 48)
    legend = Image.new("RGB", (width, 3 * font_size), "white")
    left, length = font_size // 2, max(2, width - font_size)
    legend.paste(
        colorize_depth(np.tile(np.geomspace(near, far, length), (font_size, 1)), near, far), (left, font_size // 3)
    )
    draw, font, bottom = ImageDraw.Draw(legend), ImageFont.load_default(font_size), font_size // 3 + font_size
    ticks = np.geomspace(near, far, int(np.clip(width // (7 * font_size), 2, 6)))
    for i, metres in enumerate(ticks):
        x = left + (length - 1) * i / (len(ticks) - 1)
        anchor = "la" if i == 0 else "ra" if i == len(ticks) - 1 else "ma"
        draw.line([(x, bottom), (x, bottom + font_size // 4)], fill="black")
        draw.text((x, bottom + font_size // 4), f"{metres:.{2 if metres < 10 else 1}f} m", "black", font, anchor)
    return legend


def render_preview(depth: np.ndarray, limits: tuple[float, float] | None = None) -> Image.Image:
    """Return (H, W) `depth` in colour above its legend. `limits` is (near, far), by default `compute_colour_range`."""
    near, far = limits or compute_colour_range(depth)
    height, width = depth.shape
    legend = render_legend(width, near, far)
    image = Image.new("RGB", (width, height + legend.height))
    image.paste(colorize_depth(depth, near, far))
    image.paste(legend, (0, height))
    return image
