"""Depth and mask files: PNG, PGM, PFM, TIFF, EXR, NumPy and HDF5."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DepthcalError
from .image_io import apply_orientation, check_image_size, open_image, read_orientation
from .types import Depth

FLOAT_SUFFIXES = (".exr", ".pfm", ".npy", ".npz", ".h5", ".hdf5")
"""Formats that hold measurements and never a photo."""
DEPTH_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", *FLOAT_SUFFIXES)

_SATURATED_VALUE = 65535
_FORMAT_HINT = "Export the sensor's values as 16-bit PNG, TIFF, EXR or .npy, or record a bag."
_PNG_BIT_DEPTH_OFFSET = 24


def read_depth(path: Path, per_metre: float | None) -> Depth:
    """Read a depth map whose stored value for one metre is `per_metre`. Floats without a scale are in metres."""
    return make_depth(read_array(path), per_metre, path)


def make_depth(values: np.ndarray, per_metre: float | None, name: object) -> Depth:
    """Replace NaN, infinite, negative and saturated `values` by 0. `name` identifies them in error messages."""
    if values.dtype.itemsize == 1:
        raise DepthcalError(f"{name} is 8-bit, which cannot hold metric depth. {_FORMAT_HINT}")
    if values.dtype.kind != "f":
        if per_metre is None:
            raise DepthcalError(
                f"{name} holds integers, and nothing states their unit. Set --depth-scale to the stored value of "
                "one metre: 1000 for millimetres, 256 for KITTI's files, 5000 for TUM's and ICL-NUIM's."
            )
        values = np.where(values == _SATURATED_VALUE, 0, values)
    if values.dtype != np.uint16:
        with np.errstate(over="ignore"):
            values = values.astype(np.float32, copy=False)
        values = np.where((values > 0) & (values < np.inf), values, 0)
    return Depth(np.ascontiguousarray(values), per_metre or 1.0)


def read_array(path: Path, content: str = "depth") -> np.ndarray:
    """Return the (H, W) values of a file as they are stored, in native byte order and with EXIF orientation applied.

    Args:
        path: A file with one of `DEPTH_SUFFIXES`.
        content: The word that selects an array or channel by name in a file that has several.
    """
    reader = _READERS.get(path.suffix.lower(), _read_raster)
    try:
        values = _select_channel(reader(path, content), path)
    except DepthcalError:
        raise
    except FileNotFoundError as error:
        raise DepthcalError(f"{path} does not exist.") from error
    except Exception as error:  # each parser has its own exception types for a corrupt header
        raise DepthcalError(f"{path} is not a readable {path.suffix} file ({error}). Copy or save it again.") from error
    check_image_size(values.shape[0], values.shape[1], path)
    return np.require(values, values.dtype.newbyteorder("="), ["C", "W", "E"])


def decode_with_opencv(data: np.ndarray) -> np.ndarray:
    """Decode the uint8 bytes of an image file, keeping its bit depth and its channels, which are in BGR order."""
    import cv2

    if (values := cv2.imdecode(data, cv2.IMREAD_UNCHANGED)) is None:
        raise ValueError("the image data cannot be decoded")
    return values


def _select_channel(values: np.ndarray, path: Path) -> np.ndarray:
    """Accept a single channel, three equal channels, or one non-zero channel of floats. Alpha is ignored."""
    shape = values.shape
    while values.ndim > 2 and values.shape[0] == 1 and values.shape[-1] not in (1, 3, 4):
        values = values[0]
    if values.ndim == 3 and values.shape[2] in (1, 3, 4) and values.dtype.kind in "buif":
        channels = list(np.moveaxis(values[..., :3], 2, 0))
        if values.dtype.kind == "f":
            channels = [channel for channel in channels if channel.any()] or channels
        if not all(np.array_equal(channels[0], channel, equal_nan=True) for channel in channels[1:]):
            raise DepthcalError(f"{path} is a coloured image, which cannot hold metric depth. {_FORMAT_HINT}")
        values = channels[0]
    if values.ndim != 2 or values.dtype.kind not in "buif":
        raise DepthcalError(f"{path} is {values.dtype} {shape}, which is not a depth map. {_FORMAT_HINT}")
    return values


def _select_named_array(arrays: Mapping[str, Any], content: str, path: Path) -> Any:
    """Return the only entry, else the one that is named after `content`."""
    names = list(arrays)
    exact = [name for name in names if name.lower().rpartition("/")[2] == content]
    partial = [name for name in names if content in name.lower()]
    for candidates in (names, exact, partial):
        if len(candidates) == 1:
            if content == "depth" and any(word in candidates[0].lower() for word in ("disp", "inv")):
                raise DepthcalError(f"{path} holds {candidates[0]!r}, which is disparity. Convert it to depth.")
            return arrays[candidates[0]]
    raise DepthcalError(f"{path} holds the arrays {names[:10]}. Expected exactly one, or one named {content!r}.")


def _read_raster(path: Path, content: str) -> np.ndarray:
    with open_image(path) as image:
        if image.format == "JPEG":
            raise DepthcalError(f"this is a JPEG, whose lossy 8-bit values cannot hold {content}. {_FORMAT_HINT}")
        with path.open("rb") as file:
            is_16_bit_png = image.format == "PNG" and file.read(32)[_PNG_BIT_DEPTH_OFFSET] == 16
        if is_16_bit_png and len(image.getbands()) > 1:  # Pillow would drop the low byte
            values = decode_with_opencv(np.fromfile(path, np.uint8))
        else:
            values = np.asarray(image)
        has_exif = "exif" in image.info
    return apply_orientation(values, read_orientation(path)) if has_exif else values


def _read_pfm(path: Path, content: str) -> np.ndarray:
    with path.open("rb") as file:
        has_three_channels = file.read(2) == b"PF"  # Pillow reads only the one-channel variant
    return decode_with_opencv(np.fromfile(path, np.uint8)) if has_three_channels else _read_raster(path, content)


def _read_tiff(path: Path, content: str) -> np.ndarray:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        check_image_size(page.imagelength, page.imagewidth, path)
        if page.compression not in (1, 8, 32946) or page.predictor == 3:  # tifffile alone decodes raw and deflate
            return decode_with_opencv(np.fromfile(path, np.uint8))  # applies the orientation
        values = np.moveaxis(page.asarray(), 0, 2) if page.axes == "SYX" else page.asarray()
        return apply_orientation(values, int(page.tags.valueof("Orientation", 1)))


def _read_exr(path: Path, content: str) -> np.ndarray:
    import OpenEXR

    path.stat()  # OpenEXR does not distinguish a missing file from a corrupt one
    with OpenEXR.File(str(path), separate_channels=True) as file:
        channels = {name: channel.pixels for name, channel in file.channels().items()}
    if depth_names := [name for name in channels if name.upper() == "Z"]:
        return channels[depth_names[0]]
    layers: dict[str, list[np.ndarray]] = {}
    for name, pixels in channels.items():
        layer, _, channel = name.rpartition(".")
        if channel != "A":
            layers.setdefault(layer or ("" if len(channel) == 1 else channel), []).append(pixels)
    return np.dstack(_select_named_array(layers, content, path))


def _read_npy(path: Path, content: str) -> np.ndarray:
    values = np.lib.format.open_memmap(path, mode="r")
    if values.ndim == 2:
        check_image_size(values.shape[0], values.shape[1], path)
    return np.array(values)


def _read_npz(path: Path, content: str) -> np.ndarray:
    with path.open("rb") as file, np.load(file) as arrays:
        return _select_named_array(arrays, content, path)


def _read_hdf5(path: Path, content: str) -> np.ndarray:
    import h5py

    with h5py.File(path, "r", locking=False) as file:  # many cluster file systems have no locks
        names: list[str] = []
        file.visit(names.append)
        arrays = {name: file[name] for name in names if getattr(file[name], "ndim", 0) >= 2}
        return _select_named_array(arrays, content, path)[()]


_READERS: dict[str, Callable[[Path, str], np.ndarray]] = {
    ".pfm": _read_pfm,
    ".tif": _read_tiff,
    ".tiff": _read_tiff,
    ".exr": _read_exr,
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".h5": _read_hdf5,
    ".hdf5": _read_hdf5,
}
