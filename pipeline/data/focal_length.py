"""Focal lengths in pixels: derived from EXIF tags, and validated by the field of view that they imply."""

import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from PIL.ExifTags import Base as Tag

from ..errors import DepthcalError

MIN_FIELD_OF_VIEW, MAX_FIELD_OF_VIEW = 1.0, 150.0
"""Degrees across the long side that a calibrated pinhole camera can have."""
MAX_TYPED_FIELD_OF_VIEW = 123.0
"""The same for a single typed number. The widest rectilinear photo lenses, 10 mm on full frame, cover 122 degrees."""

_FULL_FRAME_DIAGONAL = math.hypot(36, 24)
_MILLIMETRES_PER_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}
"""By FocalPlaneResolutionUnit."""
_MIN_SENSOR_DIAGONAL, _MIN_INTERCHANGEABLE_SENSOR_DIAGONAL, _MAX_SENSOR_DIAGONAL = 2.5, 15.0, 70.0
"""In millimetres: from 1/6-inch sensors to medium format."""
_SENSOR_ASPECT_RATIOS = (4 / 3, 3 / 2, 16 / 9, 5 / 4)
_UNKNOWN_CROP_UNCERTAINTY = 0.25
_EDITORS = re.compile(r"photoshop|lightroom|gimp|darktable|rawtherapee|capture one|affinity|luminar|dxo", re.I)

type _Size = tuple[int, int]


class ExifFocal(NamedTuple):
    """A focal length that was derived from EXIF tags."""

    pixels: float
    detail: str
    """How it was derived, for display."""
    uncertainty: float = 0.0
    """An assumed standard deviation of its logarithm. It is 0 unless the tags leave the crop or zoom undetermined."""


def compute_exif_focal(tags: Mapping[int, Any], size: _Size) -> ExifFocal | None:
    """Derive the focal length of an image from its EXIF tags.

    Args:
        tags: The main and Exif directories, merged.
        size: The upright (width, height) of the picture, which may have been cropped or resized since capture.

    Returns:
        None if the tags give no focal length, or imply an impossible sensor or field of view.
    """
    width, height = (round(_get_number(tags, tag)) for tag in (Tag.ExifImageWidth, Tag.ExifImageHeight))
    if tags.get(Tag.Orientation) in (5, 6, 7, 8):
        width, height = height, width
    recorded_size = (width, height) if width and height else size
    equivalent, sensor = _use_equivalent(tags, recorded_size), _use_sensor_size(tags, recorded_size)
    # An editor that crops and updates the recorded size invalidates the equivalent, but not the pixel pitch.
    focal = (equivalent or sensor) if _has_sensor_aspect_ratio(recorded_size) else (sensor or equivalent)
    if focal is None:
        return None
    focal = _adjust_to_size(focal, recorded_size, size)
    return focal if MIN_FIELD_OF_VIEW <= compute_field_of_view(focal.pixels, *size) <= MAX_FIELD_OF_VIEW else None


def convert_equivalent_focal(millimetres: float, height: int, width: int) -> float:
    """Convert a 35 mm equivalent focal length, which is defined by the diagonal of a 36x24 mm frame, to pixels."""
    return millimetres * math.hypot(height, width) / _FULL_FRAME_DIAGONAL


def compute_field_of_view(focal: float, height: int, width: int) -> float:
    """Return the degrees across the long side for `focal` in pixels."""
    return math.degrees(2 * math.atan(max(height, width) / (2 * focal)))


def check_focal(focal: float, height: int, width: int) -> None:
    """Raise `DepthcalError` unless `focal`, in pixels, is possible for a pinhole camera with this image size."""
    if not 0 < focal < math.inf:
        raise DepthcalError(f"The focal length must be a positive number of pixels, not {focal:g}.")
    if not MIN_FIELD_OF_VIEW <= compute_field_of_view(focal, height, width) <= MAX_FIELD_OF_VIEW:
        raise DepthcalError(_format_unit_error(focal, height, width))


def check_typed_focal(focal: float, height: int, width: int) -> None:
    """Apply `check_focal` with a narrower limit, because a single typed number is often in millimetres."""
    check_focal(focal, height, width)
    if compute_field_of_view(focal, height, width) > MAX_TYPED_FIELD_OF_VIEW:
        raise DepthcalError(
            f"{_format_unit_error(focal, height, width)} If the camera is that wide, give all of fx, fy, cx, cy."
        )


def _format_unit_error(focal: float, height: int, width: int) -> str:
    return (
        f"A focal length of {focal:g} pixels implies a {compute_field_of_view(focal, height, width):.0f}-degree field "
        f"of view for a {width}x{height} image. Give it in pixels: a 35 mm equivalent times "
        f"{convert_equivalent_focal(1, height, width):.1f}."
    )


def _get_number(tags: Mapping[int, Any], tag: int) -> float:
    """Return the tag's value, or 0 if it is absent or not a positive finite number."""
    value = tags.get(tag)
    return float(value) if isinstance(value, Real) and 0 < float(value) < math.inf else 0.0


def _has_sensor_aspect_ratio(size: _Size) -> bool:
    return any(math.isclose(max(size) / min(size), ratio, rel_tol=0.02) for ratio in _SENSOR_ASPECT_RATIOS)


def _use_equivalent(tags: Mapping[int, Any], size: _Size) -> ExifFocal | None:
    if not (millimetres := _get_number(tags, Tag.FocalLengthIn35mmFilm)):
        return None
    focal = ExifFocal(convert_equivalent_focal(millimetres, *size), f"EXIF 35 mm equivalent of {millimetres:g} mm")
    return focal if _has_sensor_aspect_ratio(size) else _mark_uncertain(focal, "the aspect ratio suggests a crop")


def _use_sensor_size(tags: Mapping[int, Any], size: _Size) -> ExifFocal | None:
    millimetres, resolution = _get_number(tags, Tag.FocalLength), _get_number(tags, Tag.FocalPlaneXResolution)
    unit = _MILLIMETRES_PER_UNIT.get(round(_get_number(tags, Tag.FocalPlaneResolutionUnit)) or 2)
    if not (millimetres and resolution and unit):
        return None
    pixels_per_millimetre = resolution / unit
    diagonal = math.hypot(*size) / pixels_per_millimetre
    # Editors that resize often update the recorded size and keep the pixel pitch, which shrinks the implied sensor.
    min_diagonal = _MIN_INTERCHANGEABLE_SENSOR_DIAGONAL if tags.get(Tag.LensModel) else _MIN_SENSOR_DIAGONAL
    if not min_diagonal <= diagonal <= _MAX_SENSOR_DIAGONAL:
        return None
    detail = f"EXIF focal length of {millimetres:g} mm and sensor diagonal of {diagonal:.1f} mm"
    focal = ExifFocal(millimetres * pixels_per_millimetre, detail)
    is_edited = _EDITORS.search(str(tags.get(Tag.Software)))
    return _mark_uncertain(focal, "an editor may have resized the image") if is_edited else focal


def _adjust_to_size(focal: ExifFocal, recorded_size: _Size, size: _Size) -> ExifFocal:
    """Carry a focal length from the size that EXIF records to the image's present size."""
    if sorted(size) == sorted(recorded_size):
        return focal
    origin = f"{recorded_size[0]}x{recorded_size[1]}"
    width, height = size
    # An editor may have rotated the pixels without updating the recorded size.
    for recorded_width, recorded_height in (recorded_size, recorded_size[::-1]):
        scale = max(width / recorded_width, height / recorded_height)
        if math.isclose(width * recorded_height, height * recorded_width, abs_tol=2 * max(recorded_size)):
            return focal._replace(pixels=focal.pixels * scale, detail=f"{focal.detail}, resized from {origin}")
        if scale == 1:
            return focal._replace(detail=f"{focal.detail}, cropped from {origin}")
    # Undetermined: a plain crop keeps the focal length, and the largest crop, resized, multiplies it by `scale`.
    scale = max(width / recorded_size[0], height / recorded_size[1])
    is_plain_crop = 0.5 <= scale < 1
    return _mark_uncertain(
        focal._replace(pixels=focal.pixels * (1 if is_plain_crop else scale)), f"cropped or resized from {origin}"
    )


def _mark_uncertain(focal: ExifFocal, reason: str) -> ExifFocal:
    return ExifFocal(focal.pixels, f"{focal.detail}; uncertain: {reason}", _UNKNOWN_CROP_UNCERTAINTY)
