"""The decoding of ROS `Image` and `CompressedImage` messages."""

import io
import re
import struct
from typing import Any

import numpy as np
from PIL import Image

from ..depth_io import decode_with_opencv
from ..image_io import check_image_size, convert_to_rgb

_CHANNEL_COUNTS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "mono": 1}
_OPENCV_ENCODING = re.compile(r"(8|16|32|64)([usf])c(\d?)")
_NAMED_ENCODING = re.compile(r"(rgba?|bgra?|mono|bayer_[rgb]{4})(8|16)")
_YUV_CONVERSIONS = {"yuv422": "UYVY", "uyvy": "UYVY", "yuv422_yuy2": "YUY2", "yuyv": "YUY2"}
_COMPRESSED_DEPTH_HEADER = struct.Struct("<iff")
_PNG_SIGNATURE = b"\x89PNG"


def get_encoding(message: Any) -> str:
    """Return the lower-case `encoding` of an Image or `format` of a CompressedImage."""
    return (message.format if hasattr(message, "format") else message.encoding).lower()


def decode_color(message: Any) -> np.ndarray:
    """Return uint8 (H, W, 3) RGB. Raise ValueError for an unsupported encoding or corrupt data."""
    encoding = get_encoding(message)
    if hasattr(message, "format"):
        with Image.open(io.BytesIO(message.data), formats=("JPEG", "PNG", "TIFF", "WEBP")) as image:
            pixels = convert_to_rgb(image)
        if not encoding.startswith("bayer"):
            return pixels
        pixels = np.ascontiguousarray(pixels[..., 0])
    else:
        pixels = _unpack_pixels(message)
    if encoding.startswith("bayer") or encoding in _YUV_CONVERSIONS:
        import cv2

        name = (
            f"YUV2RGB_{_YUV_CONVERSIONS[encoding]}"
            if encoding in _YUV_CONVERSIONS
            else f"Bayer{encoding[6:10].upper()}2RGB"
        )
        pixels = cv2.cvtColor(np.ascontiguousarray(pixels), getattr(cv2, f"COLOR_{name}"))
    elif pixels.shape[2] >= 3:  # the fourth channel is padding, not transparency
        pixels = pixels[..., :3] if encoding.startswith("rgb") else pixels[..., 2::-1]
    return convert_to_rgb(np.array(pixels, order="C"))


def decode_depth(message: Any) -> np.ndarray:
    """Return the stored (H, W) values: integers in the sensor's unit, or floats in metres."""
    if not hasattr(message, "format"):
        return _unpack_pixels(message)[..., 0]
    encoding, data = get_encoding(message), message.data
    if data[:4].tobytes() == _PNG_SIGNATURE or "compresseddepth" not in encoding:
        return decode_with_opencv(data)
    _, quantization_scale, quantization_offset = _COMPRESSED_DEPTH_HEADER.unpack_from(data)
    payload = data[_COMPRESSED_DEPTH_HEADER.size :]
    values = _decode_rvl(payload) if "rvl" in encoding else decode_with_opencv(payload)
    if not encoding.startswith("32f"):
        return values
    with np.errstate(divide="ignore"):  # the values are quantized inverse depth
        return np.where(values > 0, quantization_scale / (values.astype(np.float32) - quantization_offset), 0)


def _unpack_pixels(message: Any) -> np.ndarray:
    """Return the (H, W, C) array of an Image message, whose rows may be padded."""
    encoding = get_encoding(message)
    if match := _OPENCV_ENCODING.fullmatch(encoding):
        kind, bit_count, channel_count = match[2].replace("s", "i"), int(match[1]), int(match[3] or 1)
    elif match := _NAMED_ENCODING.fullmatch(encoding):
        kind, bit_count, channel_count = "u", int(match[2]), _CHANNEL_COUNTS.get(match[1], 1)
    elif encoding in _YUV_CONVERSIONS:
        kind, bit_count, channel_count = "u", 8, 2
    else:
        raise ValueError(f"the encoding {encoding!r} is not supported")
    check_image_size(message.height, message.width, "The image")
    dtype = np.dtype(f"{'>' if message.is_bigendian else '<'}{kind}{bit_count // 8}")
    rows = message.data.reshape(message.height, -1)[:, : message.width * channel_count * dtype.itemsize]
    values = rows.view(dtype).reshape(message.height, message.width, channel_count)
    return values.astype(dtype.newbyteorder("="), copy=False)


def _decode_rvl(data: np.ndarray) -> np.ndarray:
    """Decode Wilson's run-length, variable-length depth code (2017), preceded by the width and height."""
    width, height = struct.unpack_from("<II", data)
    check_image_size(height, width, "The image")
    # Each little-endian word holds eight nibbles, most significant first: a continuation bit and three value bits.
    ordered_bytes = data[8:].reshape(-1, 4)[:, ::-1].ravel()
    nibbles = np.stack([ordered_bytes >> 4, ordered_bytes & 15], axis=1).ravel().astype(np.int64)
    starts = np.flatnonzero(np.concatenate([[True], nibbles[:-1] < 8]))
    positions = np.arange(nibbles.size) - np.repeat(starts, np.diff(starts, append=nibbles.size))
    numbers = np.add.reduceat((nibbles & 7) << (3 * positions), starts)
    # The numbers are: a count of zeros, a count of measurements, and the zigzag-coded differences of those.
    is_difference, is_measured = np.zeros(numbers.size, bool), np.zeros(width * height, bool)
    index = pixel = 0
    while pixel < is_measured.size:
        pixel, count = pixel + int(numbers[index]), int(numbers[index + 1])
        is_difference[index + 2 : index + 2 + count] = is_measured[pixel : pixel + count] = True
        index, pixel = index + 2 + count, pixel + count
    differences = numbers[is_difference]
    values = np.zeros(width * height, np.uint16)
    values[is_measured] = np.cumsum((differences >> 1) ^ -(differences & 1))
    return values.reshape(height, width)
