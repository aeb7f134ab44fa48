"""COLMAP's `cameras` and `images` files, in text and binary form."""

import io
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import DepthcalError
from ..file_names import get_frame_key
from ..text import enumerate_content_lines, iterate_lines
from .calibration import CalibrationFile, CameraCalibration, make_matrix

_PARAMETER_COUNTS = {
    "SIMPLE_PINHOLE": 3,
    "PINHOLE": 4,
    "SIMPLE_RADIAL": 4,
    "RADIAL": 5,
    "OPENCV": 8,
    "OPENCV_FISHEYE": 8,
    "FULL_OPENCV": 12,
    "FOV": 5,
    "SIMPLE_RADIAL_FISHEYE": 4,
    "RADIAL_FISHEYE": 5,
    "THIN_PRISM_FISHEYE": 12,
    "RAD_TAN_THIN_PRISM_FISHEYE": 16,
}
"""In the order of the binary model IDs."""


def read_colmap_model(path: Path) -> CalibrationFile:
    """Read `cameras.txt` or `cameras.bin`. With several cameras, the adjacent `images` file assigns them to frames."""
    is_binary, images_path = path.suffix == ".bin", path.with_stem("images")
    try:
        cameras = dict(_read_binary_cameras(path) if is_binary else _read_text_cameras(path))
        result = CalibrationFile(list(cameras.values()))
        if len(cameras) > 1 and images_path.exists():
            images = _read_binary_images(images_path) if is_binary else _read_text_images(images_path)
            result.cameras_by_frame = {get_frame_key(name): cameras[camera_id] for camera_id, name in images}
    except (ValueError, LookupError, TypeError, OSError, struct.error) as error:
        raise DepthcalError(f"{path} is not a readable COLMAP model ({error!r}). Export it again.") from error
    return result


def _make_calibration(path: Path, model: str, width: int, height: int, values: Sequence[float]) -> CameraCalibration:
    if model.startswith(("SIMPLE", "RADIAL")):  # these models have one focal length
        values = (values[0], *values)
    return CameraCalibration(str(path), make_matrix(*values[:4]), (height, width), "", model, tuple(values[4:]))


def _read_text_cameras(path: Path) -> Iterator[tuple[int, CameraCalibration]]:
    for _, line in enumerate_content_lines(iterate_lines(path), path):
        camera_id, model, width, height, *values = line.split()
        yield int(camera_id), _make_calibration(path, model, int(width), int(height), list(map(float, values)))


def _read_text_images(path: Path) -> Iterator[tuple[int, str]]:
    for _, line in enumerate_content_lines(iterate_lines(path), path):
        if any(character.isalpha() for character in line[-4:]):  # the other lines list 2D points
            *_, camera_id, name = line.split(maxsplit=9)
            yield int(camera_id), name


def _unpack_values(file: io.BufferedReader, layout: str) -> tuple:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _read_binary_cameras(path: Path) -> Iterator[tuple[int, CameraCalibration]]:
    with path.open("rb") as file:
        for _ in range(*_unpack_values(file, "<Q")):
            camera_id, model_id, width, height = _unpack_values(file, "<IIQQ")
            model, count = list(_PARAMETER_COUNTS.items())[model_id]
            yield camera_id, _make_calibration(path, model, width, height, _unpack_values(file, f"<{count}d"))


def _read_binary_images(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as file:
        for _ in range(*_unpack_values(file, "<Q")):
            camera_id = _unpack_values(file, "<I7dI")[-1]
            name = b"".join(iter(lambda: _unpack_values(file, "c")[0], b"\0"))
            file.seek(24 * _unpack_values(file, "<Q")[0], io.SEEK_CUR)  # 2D points
            yield camera_id, name.decode(errors="surrogateescape")
