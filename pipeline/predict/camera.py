"""Pinhole intrinsics of one image, from the caller, from EXIF or from the heads' estimate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from ..data.image_io import Photo, check_focal, check_typed_focal
from ..errors import DepthcalError

CameraSpec = float | Sequence[float] | Sequence[Sequence[float]] | np.ndarray | torch.Tensor
"""A focal length, (fx, fy, cx, cy) or a 3x3 camera matrix, in pixels of the upright image."""

DEFAULT_FOCAL = 1.0
"""In short sides, for heads that give no estimate: a phone's main camera, 26 mm equivalent at 4:3."""

_MAX_SKEW = 0.01
"""Largest ratio of a camera matrix's skew to fx that is treated as zero."""


@dataclass(frozen=True)
class Intrinsics:
    """A pinhole camera in pixels of the upright image. The centre of the top left pixel is (0, 0)."""

    fx: float
    fy: float
    cx: float
    cy: float
    source: Literal["given", "exif", "guess"]
    detail: str = ""
    """Where the focal length came from, as a phrase for display."""
    uncertainty: float = 0.0
    """Standard deviation of the log of an EXIF focal length. Positive if the photo was cropped."""

    def unproject_pixels(self, columns: np.ndarray, rows: np.ndarray, depth: np.ndarray) -> np.ndarray:
        """Return the (3, ...) coordinates in metres (x right, y down, z forward) of pixels with z-depth `depth`."""
        return np.stack([(columns - self.cx) / self.fx * depth, (rows - self.cy) / self.fy * depth, depth])


def resolve_camera(photo: Photo, focal: CameraSpec | None) -> Intrinsics | None:
    """Return the camera given by `focal`, else the one given by EXIF, else None."""
    if focal is None:
        if photo.focal is None:
            return None
        detail = photo.focal_detail or "read from EXIF"
        return Intrinsics(photo.focal, photo.focal, *_get_centre(photo), "exif", detail, photo.focal_uncertainty)
    values = _parse_camera(focal)
    if len(values) == 1:
        check_typed_focal(values[0], *photo.content.shape[:2])
        values = [values[0], values[0], *_get_centre(photo)]
    fx, fy, cx, cy = values
    for length in (fx, fy):
        check_focal(length, *photo.content.shape[:2])
    height, width = photo.pixels.shape[:2]
    if not (0 <= cx <= width and 0 <= cy <= height):
        raise DepthcalError(
            f"The principal point ({cx:g}, {cy:g}) is outside the {width}x{height} image. "
            "Give fx, fy, cx, cy in pixels of the upright image at this size."
        )
    return Intrinsics(fx, fy, cx, cy, "given", "given by the user")


def estimate_camera(photo: Photo, assumed_focal: float) -> Intrinsics:
    """Return a centred camera for the heads' `assumed_focal`, which is in short sides and NaN if they have none."""
    detail = "estimated by the model"
    if math.isnan(assumed_focal):
        assumed_focal, detail = DEFAULT_FOCAL, "assumed to be that of a phone's main camera"
    focal = assumed_focal * min(photo.content.shape[:2])
    return Intrinsics(focal, focal, *_get_centre(photo), "guess", detail)


def compute_relative_focal(camera: Intrinsics | None, photo: Photo) -> float:
    """Return the focal length as the heads take it: in short sides of the photo's content, or NaN if unknown."""
    return math.nan if camera is None else camera.fy / min(photo.content.shape[:2])


def _get_centre(photo: Photo) -> tuple[float, float]:
    height, width = photo.pixels.shape[:2]
    left, top, right, bottom = photo.content_box or (0, 0, width, height)
    return (left + right - 1) / 2, (top + bottom - 1) / 2


def _parse_camera(focal: CameraSpec) -> list[float]:
    """Return [f] or [fx, fy, cx, cy]."""
    try:
        values = np.atleast_1d(np.asarray(focal.tolist() if isinstance(focal, torch.Tensor) else focal, dtype=float))
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.shape in ((1,), (4,)):
        return values.tolist()
    if values.shape != (3, 3):
        raise DepthcalError(
            f"`focal` must be one focal length, (fx, fy, cx, cy) or a 3x3 camera matrix, in pixels; got {focal!r}."
        )
    (fx, skew, cx), (below_diagonal, fy, cy), last_row = values.tolist()
    if not (np.allclose([below_diagonal, *last_row], [0, 0, 0, 1], atol=1e-6) and abs(skew) <= _MAX_SKEW * abs(fx)):
        raise DepthcalError(
            f"A camera matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] in pixels; got {values.tolist()}. "
            "Transpose it if it is column-major."
        )
    return [fx, fy, cx, cy]
