"""Conversion of the caller's images and maps to NumPy."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..data.image_io import Photo, make_photo, read_photo
from ..errors import DepthcalError

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor | Photo
MapInput = np.ndarray | torch.Tensor | Image.Image

MIN_SIDE = 16
_CHANNEL_COUNTS = 1, 3, 4


def load_photo(image: ImageInput) -> Photo:
    """Return `image` as upright 8-bit RGB. Arrays and tensors may have their channels first or last."""
    if isinstance(image, Photo):
        photo = image
    elif isinstance(image, str | os.PathLike):
        photo = read_photo(os.fspath(image))
    elif isinstance(image, Image.Image):
        photo = make_photo(image)
    else:
        array = _convert_to_array(image)
        if array.ndim == 3 and array.shape[0] in _CHANNEL_COUNTS and array.shape[2] not in _CHANNEL_COUNTS:
            array = array.transpose(1, 2, 0)
        photo = make_photo(array)
    height, width = photo.content.shape[:2]
    if min(height, width) < MIN_SIDE:
        raise DepthcalError(f"The image is {width}x{height}; each side needs {MIN_SIDE} pixels or more.")
    return photo


def convert_map(values: MapInput, parameter: str) -> np.ndarray:
    """Return `values` as a 2D numeric array, dropping axes of length 1. `parameter` names it in the error message."""
    array = _convert_to_array(values).squeeze()
    if array.ndim != 2 or not array.size or array.dtype.kind not in "fiu":
        raise DepthcalError(
            f"`{parameter}` must be one numeric channel of shape (height, width); got {array.dtype} {array.shape}."
        )
    return array


def _convert_to_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.float64), np.nan)
    return np.asarray(values)
