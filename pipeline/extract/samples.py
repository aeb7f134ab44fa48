"""Decode a frame into backbone inputs, and convert the backbone's outputs into cache rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import xxhash

from ..calibration.oracle import fit_oracle
from ..calibration.sketch import make_sketch
from ..data import Box, Depth, Frame, Split, get_backbone_window, get_training_protocol, load_depth, load_image
from ..data.geometry import resize_map
from ..errors import DepthcalError
from ..frozen.backbones.border import find_border
from ..store.external import compute_moments
from ..store.schema import FrameMaps
from ..store.views import View, map_to_grid, select_view

VIEW_PIXEL_COUNT = 4096
"""A view stores this many of its valid pixels instead of its maps. Its sketch and oracle use all of them."""
_FLOAT16_EXPONENT_BITS = 0x7C00


@dataclass(frozen=True)
class FrameMetadata:
    image_hash: str
    size: tuple[int, int]
    window: Box
    depth: Depth
    """Over the window, at its stored resolution."""


@dataclass(frozen=True)
class Sample:
    """One input of the backbone: a frame's window, or one view of it."""

    image: np.ndarray
    frame: FrameMetadata
    """For a view, its depth is 0 outside the training mask."""
    view: View | None = None

    def crop_map(self, values: np.ndarray) -> np.ndarray:
        """Return the part of a map of the whole image that corresponds to `image`."""
        return self.view.crop_image(values) if self.view else values[self.frame.window.slices]


def decode_samples(split: Split, frame: Frame, view_indices: list[int] | None) -> list[Sample]:
    """Return the frame as one sample if `view_indices` is None, and otherwise those views of it."""
    image, depth = load_image(split, frame), load_depth(split, frame)
    size = image.shape[0], image.shape[1]
    window = get_backbone_window(split.dataset, *size)
    image_hash = xxhash.xxh3_64_hexdigest(np.ascontiguousarray(image).data)
    depth_values = np.ascontiguousarray(
        depth.values[map_to_grid(window, Box(0, size[0], 0, size[1]), depth.values.shape)[0]]
    )
    metadata = FrameMetadata(image_hash, size, window, Depth(depth_values, depth.per_metre))
    if view_indices is None:
        return [Sample(image[window.slices], metadata)]
    metadata = _apply_training_mask(split.dataset, metadata)
    region, valid = _find_content_box(image, window), metadata.depth.values > 0
    views = [select_view(image_hash, index, region, window, valid) for index in view_indices]
    return [Sample(np.ascontiguousarray(view.crop_image(image)), metadata, view) for view in views]


def _apply_training_mask(dataset: str, frame: FrameMetadata) -> FrameMetadata:
    shape = frame.depth.values.shape
    flat_indices = np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape)
    selected, values = get_training_protocol(dataset).select_pixels(flat_indices, frame.depth, frame.size, frame.window)
    masked = np.zeros(shape, values.dtype)
    masked.ravel()[selected] = values
    return replace(frame, depth=Depth(masked, frame.depth.per_metre))


def _find_content_box(image: np.ndarray, window: Box) -> Box:
    """Return `window` without a uniform border, such as NYUv2's white one."""
    pixels = torch.from_numpy(np.require(image[window.slices], requirements=["C", "W"])).permute(2, 0, 1)
    widths = find_border(pixels).tolist()
    if widths.count(0) == 1:  # the fourth side merges with a white wall
        widths = [width or max(widths) for width in widths]
    top, bottom, left, right = widths
    return Box(window.top + top, window.bottom - bottom, window.left + left, window.right - right)


def summarize_sample(
    dataset: str, key: bytes, sample: Sample, y: np.ndarray, features: dict[str, np.ndarray]
) -> FrameMaps:
    """Return the cache row of `sample`, given Y at the size of its image."""
    if sample.view:
        return _summarize_view(key, sample.frame, sample.view, y, features)
    return summarize_frame(dataset, key, sample.frame, y, features)


def summarize_frame(
    dataset: str, key: bytes, frame: FrameMetadata, y: np.ndarray, features: dict[str, np.ndarray]
) -> FrameMaps:
    """Return a frame's cache row. The oracle and the sketch are fitted to Y as it is stored, in float16."""
    if y.shape != frame.depth.values.shape:
        y = resize_map(y, frame.depth.values.shape)
    y = convert_to_float16(y, "The backbone's output")
    pixels = get_training_protocol(dataset).select_pixels(y, frame.depth, frame.size, frame.window)
    return _build_row(key, frame, y, features, pixels)


def _summarize_view(
    key: bytes, frame: FrameMetadata, view: View, y: np.ndarray, features: dict[str, np.ndarray]
) -> FrameMaps:
    rounded_y = convert_to_float16(y, "The backbone's output")
    depth_slices, y_indices = map_to_grid(view.box, frame.window, frame.depth.values.shape)
    depth = frame.depth.values[depth_slices]
    valid = depth > 0
    grid_y = rounded_y[:, ::-1] if view.flipped else rounded_y
    pixels = (grid_y if grid_y.shape == depth.shape else grid_y[y_indices])[valid], depth[valid]
    pixel_count = min(len(pixels[0]), VIEW_PIXEL_COUNT)
    selected = np.sort(np.random.default_rng(0).choice(len(pixels[0]), pixel_count, replace=False, shuffle=False))
    y_sample, depth_sample = (np.pad(values[selected], (0, VIEW_PIXEL_COUNT - pixel_count))[None] for values in pixels)
    height, width = view.box.shape
    metadata = FrameMetadata(
        frame.image_hash, (height, width), Box(0, height, 0, width), Depth(depth_sample, frame.depth.per_metre)
    )
    attributes: dict[str, Any] = {
        "crop": view.box,
        "flipped": view.flipped,
        "frame_size": frame.size,
        "y_moments": compute_moments(torch.from_numpy(rounded_y).float().numpy()),
    }
    row = _build_row(key, metadata, y_sample, features, pixels)
    return replace(row, valid_pixels=pixel_count, view_attributes=attributes)


def _build_row(
    key: bytes,
    frame: FrameMetadata,
    y: np.ndarray,
    features: dict[str, np.ndarray],
    pixels: tuple[np.ndarray, np.ndarray],
) -> FrameMaps:
    if not all(np.isfinite(vector).all() for vector in features.values()):
        raise DepthcalError("The backbone's features are not finite. Try --precision float32.")
    return FrameMaps(
        key=key,
        y=y,
        depth=frame.depth.values,
        oracle=np.array(fit_oracle(*pixels, frame.depth.per_metre)),
        sketch=make_sketch(*pixels, frame.depth.per_metre),
        features=features,
        image_hash=frame.image_hash,
        size=frame.size,
        window=frame.window,
        valid_pixels=int(np.count_nonzero(pixels[1])),
        per_metre=float(frame.depth.per_metre),
    )


def convert_to_float16(values: np.ndarray, description: str) -> np.ndarray:
    """Return `values` as float16. Raise `DepthcalError`, which starts with `description`, if any is not finite."""
    rounded = torch.from_numpy(values).half().numpy()  # several times faster than NumPy's conversion
    if (rounded.view(np.uint16) & _FLOAT16_EXPONENT_BITS).max() == _FLOAT16_EXPONENT_BITS:
        raise DepthcalError(
            f"{description} reaches {np.abs(values).max():g}, which float16 cannot represent. "
            "Check the model's weights, or try --precision float32."
        )
    return rounded
