"""A camera as a calibration states it, and its validation and conversion to the pixels of an image."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...errors import DepthcalError
from ..geometry import distort_coordinates, has_same_aspect_ratio
from ..types import Camera

log = logging.getLogger(__name__)

MAX_DISTORTION = 0.05
"""Relative displacement at the image border above which lens distortion is reported."""
MAX_CENTRE_RATIO = 1.25
"""A principal point that is this multiple of the image centre on both axes belongs to another resolution."""

_NON_PINHOLE_MODEL = re.compile(
    r"fish|equi|kannala|omni|spher|theta|scaramuzza|panoram|cata|unified|(?<![a-z])(kb\d?|mei|ds|e?ucm|fov)(?![a-z])"
)


class ResolutionMismatchError(DepthcalError):
    """The calibration is for another image size and cannot be rescaled. Another calibration may match."""


@dataclass(frozen=True)
class CameraCalibration:
    """One camera of a calibration file or a CameraInfo message, not yet validated."""

    source: str
    """The file or topic."""
    matrix: tuple[float, ...]
    """The nine entries of the 3x3 camera matrix, in row-major or column-major order."""
    size: tuple[int, int] | None = None
    """The (height, width) that the matrix refers to, if it is stated."""
    label: str = ""
    """The camera's name within the source."""
    model: str = ""
    distortion: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.source} ({self.label})" if self.label else self.source

    @property
    def is_transposed(self) -> bool:
        return self.matrix[2] == self.matrix[5] == 0 and bool(self.matrix[6] and self.matrix[7])

    def get_camera(self) -> Camera:
        """Return the intrinsics at the calibration's own resolution. Raise if it is not a valid pinhole camera."""
        if _NON_PINHOLE_MODEL.search(self.model.lower()):
            raise DepthcalError(
                f"{self.name} has the lens model {self.model!r}, but only pinhole cameras are supported. Undistort the "
                "images and the depth and supply the new intrinsics, or set --focal if they are already undistorted."
            )
        matrix = np.reshape(self.matrix, (3, 3))
        (fx, skew, cx), (zero, fy, cy), last_row = (matrix.T if self.is_transposed else matrix).tolist()
        is_valid = np.isfinite(matrix).all() and fx > 0 and fy > 0 and 0.5 <= fx / fy <= 2
        if not (is_valid and np.allclose([zero, *last_row], [0, 0, 0, 1], atol=1e-3) and abs(skew) < 0.02 * fx):
            raise DepthcalError(
                f"{self.name} holds {matrix.tolist()}, which is not a camera matrix. Expected [[fx, 0, cx], "
                "[0, fy, cy], [0, 0, 1]] with positive, similar fx and fy. Correct it, or set --focal."
            )
        return Camera(fx, fy) if cx == cy == _UNSTATED else Camera(fx, fy, cx, cy)

    def fit_to_image(self, size: tuple[int, int], orientation: int = 1) -> Camera:
        """Return the intrinsics in the pixels of an upright image of `size` (height, width).

        A calibration in the stored orientation is rotated if the EXIF `orientation` swaps the image's axes.
        """
        camera = self.get_camera()
        if orientation >= 5 and self._is_landscape(camera) == (size[1] < size[0]):
            return _rotate_camera(self.fit_to_image((size[1], size[0])), size, orientation)
        height, width = size
        if camera.cx is not None and camera.cy is not None and max(camera.cx, camera.cy) < 1 and camera.fx < 20:
            camera = Camera(camera.fx * width, camera.fy * height, camera.cx * width, camera.cy * height)  # normalized
        elif self.size and self.size != size:
            if not has_same_aspect_ratio(self.size, size):
                raise ResolutionMismatchError(
                    f"{self.name} is for {self.size[1]}x{self.size[0]} images, but the images are {width}x{height}, "
                    "which is another aspect ratio. Supply the intrinsics of these images, or set --focal."
                )
            camera = rescale_camera(camera, self.size, size)
        if camera.cx is not None and camera.cy is not None:
            ratios = 2 * (camera.cx + 0.5) / width, 2 * (camera.cy + 0.5) / height
            is_scaled = min(ratios) > MAX_CENTRE_RATIO or max(ratios) < 1 / MAX_CENTRE_RATIO
            if not (0 < camera.cx < width and 0 < camera.cy < height) or (is_scaled and not self.size):
                raise ResolutionMismatchError(
                    f"{self.name} has its principal point at ({camera.cx:g}, {camera.cy:g}), far from the centre of "
                    f"the {width}x{height} images. State the calibration's resolution in intrinsics.json, as in "
                    '{"width": 1280, "height": 960, "fx": 1050, "fy": 1050, "cx": 640, "cy": 480}, or set --focal.'
                )
        return camera

    def log_usage(self, recording: str, camera: Camera, size: tuple[int, int]) -> None:
        """Report that `camera`, the result of `fit_to_image(size)`, is used for `recording`."""
        notes = [f"from {self.name}"] + ["read as column-major"] * self.is_transposed
        if self.size and self.size != size:
            notes.append(f"rescaled from {self.size[1]}x{self.size[0]} to {size[1]}x{size[0]}")
        log_intrinsics(recording, camera, ", ".join(notes))
        border = np.array(size[1] / 2 / camera.fx)
        displacement = abs(float(distort_coordinates(border, np.array(0.0), self.distortion)[0] / border) - 1)
        if displacement > MAX_DISTORTION:
            message = "%s states lens distortion of %.0f%% at the image border. The images are used as they are."
            log.warning(message, self.name, 100 * displacement)

    def _is_landscape(self, camera: Camera) -> bool | None:
        if self.size:
            return self.size[1] > self.size[0]
        return None if camera.cx is None or camera.cy is None else camera.cx > camera.cy


@dataclass
class CalibrationFile:
    """Everything that one calibration file states."""

    cameras: list[CameraCalibration] = field(default_factory=list)
    cameras_by_frame: dict[str, CameraCalibration] = field(default_factory=dict)
    """Per-frame cameras, by the `get_frame_key` of the image's file name."""
    depth_scale: float | None = None
    """Stored units per metre."""
    depth_scales_by_frame: dict[str, float] = field(default_factory=dict)
    implies_millimetres: bool = False
    """Whether the file's format defines integer depth to be in millimetres."""


_UNSTATED = -1.0


def make_matrix(fx: float, fy: float, cx: float | None = None, cy: float | None = None) -> tuple[float, ...]:
    """Return the row-major entries of a camera matrix. The principal point is optional."""
    cx, cy = (_UNSTATED, _UNSTATED) if cx is None or cy is None else (cx, cy)
    return fx, 0, cx, 0, fy, cy, 0, 0, 1


def parse_matrix(numbers: Sequence[float]) -> tuple[float, ...] | None:
    """Return the camera matrix in a 3x3, 3x4 or 4x4 matrix or in `fx fy cx cy`, or None for another length."""
    if len(numbers) == 4:
        return make_matrix(*numbers)
    if len(numbers) in (9, 12, 16):
        return tuple(np.reshape(numbers, (-1, 3 if len(numbers) == 9 else 4))[:3, :3].ravel().tolist())
    return None


def rescale_camera(camera: Camera, size: tuple[int, int], new_size: tuple[int, int]) -> Camera:
    """Return the intrinsics of an image that is resized from `size` to `new_size`, both (height, width)."""
    y_scale, x_scale = new_size[0] / size[0], new_size[1] / size[1]
    camera = replace(camera, fx=camera.fx * x_scale, fy=camera.fy * y_scale)
    if camera.cx is None or camera.cy is None:
        return camera
    return replace(camera, cx=(camera.cx + 0.5) * x_scale - 0.5, cy=(camera.cy + 0.5) * y_scale - 0.5)


def get_focal_length(width: float, field_of_view: float) -> float:
    """Return the focal length in pixels for a horizontal `field_of_view` in radians."""
    return width / 2 / math.tan(field_of_view / 2)


def log_intrinsics(recording: str, camera: Camera | None, origin: str) -> None:
    """Report the intrinsics of the first frame of `recording`."""
    if camera is None:
        log.info("Intrinsics of %s: none found. Add intrinsics.json or set --focal if they are known.", recording)
    else:
        values = ", ".join(f"{name} {value:.1f}" for name, value in vars(camera).items() if value is not None)
        log.info("Intrinsics of %s: %s, %s.", recording, values, origin)


def _rotate_camera(camera: Camera, upright_size: tuple[int, int], orientation: int) -> Camera:
    if camera.cx is None or camera.cy is None:
        return Camera(camera.fy, camera.fx)
    cx = upright_size[1] - 1 - camera.cy if orientation in (6, 7) else camera.cy
    cy = upright_size[0] - 1 - camera.cx if orientation in (7, 8) else camera.cx
    return Camera(camera.fy, camera.fx, cx, cy)
