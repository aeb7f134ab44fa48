"""The pixels and the ground truth of a custom data set's frame, from files, a video or a bag."""

import math
import posixpath
from pathlib import Path

import numpy as np

from ...errors import DepthcalError
from ..depth_io import make_depth, read_array, read_depth
from ..geometry import has_same_aspect_ratio, resize_nearest
from ..image_io import apply_orientation, read_orientation, read_pixels, read_size
from ..intrinsics.calibration import get_focal_length
from ..intrinsics.documents import load_document, parse_numbers
from ..paths import get_suffix, split_member
from ..types import Camera, Depth, Frame
from .bag import list_storage_files
from .bag_frames import read_bag_depth, read_bag_image, read_bag_image_size
from .frame_lists import MIDDLEBURY_DISPARITIES
from .video import VIDEO_SUFFIXES, open_video_reader

HYPERSIM_FIELD_OF_VIEW = math.pi / 3
_HYPERSIM_SUFFIX = ".depth_meters.hdf5"
_EDGE_MAP_SIZE = (48, 64)
_EDGE_CORRELATION_MARGIN = 0.1


def read_frame_image(root: Path, image: str) -> np.ndarray:
    """Return the upright uint8 (H, W, 3) pixels of `image`."""
    file, member = split_member(image)
    if not member:
        return read_pixels(root / image)
    if get_suffix(file) in VIDEO_SUFFIXES:
        return open_video_reader(root / file).read_frame(int(member))
    return read_bag_image(root, image)


def read_image_geometry(root: Path, image: str) -> tuple[tuple[int, int], int]:
    """Return the upright (height, width) of `image` and its EXIF orientation, without decoding it."""
    file, member = split_member(image)
    if not member:
        return read_size(root / image), read_orientation(root / image)
    if get_suffix(file) in VIDEO_SUFFIXES:
        video = open_video_reader(root / file)
        return video.size, video.orientation
    return read_bag_image_size(root, image), 1


def read_frame_depth(root: Path, frame: Frame, per_metre: float | None) -> Depth:
    """Return the masked, upright z-depth of `frame`, at its stored resolution but no larger than the image."""
    depth = _read_stored_depth(root, frame, per_metre)
    size, orientation = read_image_geometry(root, frame.image)
    values = depth.values
    turn_depth = orientation != 1 and _is_in_sensor_orientation(root, frame, values, size, orientation)
    if turn_depth:
        values = apply_orientation(values, orientation)
    if not has_same_aspect_ratio(values.shape, size):
        raise DepthcalError(
            f"{root / frame.depth} is {values.shape[1]}x{values.shape[0]}, but its image {frame.image} is "
            f"{size[1]}x{size[0]} when upright, which is another aspect ratio. Register the depth to the image."
        )
    if values.shape[0] > size[0] or values.shape[1] > size[1]:
        values = resize_nearest(values, size)
    if frame.mask:
        mask = apply_orientation(read_array(root / frame.mask, "mask"), orientation if turn_depth else 1)
        if not has_same_aspect_ratio(mask.shape, size):
            raise DepthcalError(
                f"{root / frame.mask} has another aspect ratio than {frame.depth}. Resize or remove it."
            )
        values = values * (resize_nearest(mask, values.shape) > 0)
    return Depth(np.ascontiguousarray(values), depth.per_metre)


def list_additional_sources(root: Path, depth: str) -> tuple[str, ...]:
    """Return the files besides `depth` that the ground truth is computed from."""
    directory, name = posixpath.split(split_member(depth)[0])
    if name == "metadata.yaml":
        return tuple(posixpath.join(directory, file) for file in list_storage_files(root / directory))
    return (posixpath.join(directory, "calib.txt"),) if name in MIDDLEBURY_DISPARITIES else ()


def find_implied_camera(root: Path, frame: Frame) -> Camera | None:
    """Return the camera that the format of the depth file defines: Hypersim's default one."""
    if not frame.depth.endswith(_HYPERSIM_SUFFIX):
        return None
    (height, width), _ = read_image_geometry(root, frame.image)
    focal = get_focal_length(width, HYPERSIM_FIELD_OF_VIEW)
    return Camera(focal, focal, (width - 1) / 2, (height - 1) / 2)


def _read_stored_depth(root: Path, frame: Frame, per_metre: float | None) -> Depth:
    if split_member(frame.depth)[1]:
        return read_bag_depth(root, frame, per_metre)
    path = root / frame.depth
    if path.name in MIDDLEBURY_DISPARITIES:
        return _convert_middlebury_disparity(path)
    depth = read_depth(path, per_metre)
    if not path.name.endswith(_HYPERSIM_SUFFIX):
        return depth
    height, width = depth.values.shape  # Hypersim stores the distance from the optical centre
    rows, columns = np.ogrid[:height, :width]
    radii = np.hypot(rows - (height - 1) / 2, columns - (width - 1) / 2) / get_focal_length(
        width, HYPERSIM_FIELD_OF_VIEW
    )
    return make_depth(depth.values / np.hypot(1, radii), depth.per_metre, path)


def _convert_middlebury_disparity(path: Path) -> Depth:
    """Apply z = baseline * f / (disparity + doffs), with the values in calib.txt. The baseline is in millimetres."""
    calibration_path = path.with_name("calib.txt")
    try:
        document = load_document(calibration_path)
        focal, baseline, offset = (parse_numbers(document[key])[0] for key in ("cam0", "baseline", "doffs"))
    except (DepthcalError, LookupError, TypeError) as error:
        raise DepthcalError(
            f"{path} is disparity. Converting it needs cam0, baseline and doffs in {calibration_path}."
        ) from error
    with np.errstate(divide="ignore"):
        return make_depth(baseline / 1000 * focal / (read_array(path) + offset), None, path)


def _is_in_sensor_orientation(
    root: Path, frame: Frame, values: np.ndarray, size: tuple[int, int], orientation: int
) -> bool:
    """Return whether depth `values` still need the `orientation` that made their image upright."""
    if orientation >= 5 and not has_same_aspect_ratio(size, size[::-1]):
        return not has_same_aspect_ratio(values.shape, size)
    if get_suffix(frame.depth) == ".png" and read_orientation(root / frame.depth) != 1:
        return False  # its own tag was applied
    # The shapes do not tell. Sensors store both in one orientation, so that is assumed unless the edges contradict it.
    image_edges = _compute_edge_map(read_frame_image(root, frame.image)[..., 1])
    stored, turned = (
        np.vdot(image_edges, _compute_edge_map(candidate))
        for candidate in (values, apply_orientation(values, orientation))
    )
    return bool(turned > stored - _EDGE_CORRELATION_MARGIN)


def _compute_edge_map(values: np.ndarray) -> np.ndarray:
    """Return the gradient magnitude of a thumbnail, with zero mean and unit norm."""
    edges = np.sqrt(np.hypot(*np.gradient(resize_nearest(values, _EDGE_MAP_SIZE).astype(float))))
    edges -= edges.mean()
    return edges / (np.linalg.norm(edges) or 1)
