"""Conversion of a decoded PyAV frame to the image that a player displays."""

from typing import Any

import numpy as np

from .color import ColorSpace, convert_to_srgb

_ORIENTATIONS = {(1, 1): (1, 5), (-1, 1): (2, 6), (-1, -1): (3, 7), (1, -1): (4, 8)}
"""By the direction of the displayed x and y axes: the EXIF orientation without and with transposition."""


def convert_frame_to_srgb(frame: Any, width: int | None = None, height: int | None = None) -> np.ndarray:
    """Return the frame as uint8 (H, W, 3) sRGB in its stored orientation, at `width` and `height` if given."""
    from av.video.reformatter import VideoReformatter

    color_space = ColorSpace(frame.color_primaries, frame.color_trc)
    pixel_format = "rgb48le" if color_space.needs_conversion else "rgb24"
    interpolation = None if width in (None, frame.width) else "LANCZOS"
    reformatter = VideoReformatter()  # the frame's own is not thread-safe
    pixels = reformatter.reformat(frame, width, height, pixel_format, interpolation=interpolation).to_ndarray()
    return convert_to_srgb(pixels, color_space) if color_space.needs_conversion else pixels


def get_frame_orientation(frame: Any) -> int:
    """Return the EXIF orientation, 1 to 8, that is equivalent to the frame's display matrix."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    # The stored pixel (x, y) is displayed at (xx * x + yx * y, xy * x + yy * y).
    (xx, xy), (yx, yy) = np.frombuffer(matrix, np.int32, 9).reshape(3, 3)[:2, :2].tolist()
    is_transposed = abs(xy) > abs(xx)
    x_factor, y_factor = (yx, xy) if is_transposed else (xx, yy)
    return _ORIENTATIONS[-1 if x_factor < 0 else 1, -1 if y_factor < 0 else 1][is_transposed]
