"""Detection of panoramas, whose pixels do not follow a pinhole camera."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.ExifTags import Base as Tag

from ..errors import DepthcalError

_PROJECTION = re.compile(r"""(?:ProjectionType\s*(?:=\s*["']|>)|Projection:)\s*([A-Za-z][\w-]*)""")
"""Photo Sphere XMP, as an attribute or an element, and the EXIF comment of the Hugin stitcher."""
_PINHOLE_PROJECTIONS = ("rectilinear", "perspective")
_APPLE_PANORAMA = 6
"""The value of CustomRendered in a sweep panorama from iOS."""


def check_projection(pixels: np.ndarray, tags: Mapping[int, Any], xmp: bytes | str) -> None:
    """Raise `DepthcalError` if the EXIF `tags`, the `xmp` packet or the uint8 (H, W, 3) `pixels` show a panorama."""
    metadata = (xmp, tags.get(Tag.UserComment))
    text = " ".join(item.decode("latin-1") if isinstance(item, bytes) else str(item) for item in metadata)
    if match := _PROJECTION.search(text):
        if match[1].lower() not in _PINHOLE_PROJECTIONS:
            raise build_panorama_error(match[1].lower())
    elif tags.get(Tag.CustomRendered) == _APPLE_PANORAMA:
        raise build_panorama_error("cylindrical")
    elif _is_full_sphere(pixels):
        raise build_panorama_error("equirectangular")


def build_panorama_error(projection: str) -> DepthcalError:
    """Return the error for an input in the named projection."""
    return DepthcalError(
        f"This is a panorama ({projection} projection), and metric depth needs a pinhole image. "
        "Export a perspective view from it, and give that view's focal length."
    )


def _is_full_sphere(pixels: np.ndarray) -> bool:
    """Recognize an untagged sphere: 2:1, with one point at each pole, and a right edge that continues into the left."""
    height, width = pixels.shape[:2]
    if width != 2 * height:
        return False
    left, right = pixels[:, 0].astype(np.float32), pixels[:, -1].astype(np.float32)
    distant_columns = pixels[:, width // 8 : -(width // 8) : max(1, width // 8)]
    if not distant_columns.size:
        return False
    contrast = np.abs(distant_columns - left[:, None]).mean()
    pole_variation = pixels[[0, -1]].std(axis=1).mean()
    equator_variation = pixels[height // 2].std(axis=0).mean()
    is_continuous = left.std(axis=0).mean() > 10 and np.abs(left - right).mean() < 0.15 * contrast
    is_mirrored = np.abs(pixels[:, width // 4].astype(np.float32) - pixels[:, -1 - width // 4]).mean() < 0.3 * contrast
    return bool(is_continuous and not is_mirrored and pole_variation < 0.25 * equator_variation)
