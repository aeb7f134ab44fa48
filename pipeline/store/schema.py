"""The directory, arrays and attributes of each kind of shard."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..utils.model_id import ModelId
from .filesystem import Storage
from .keys import KEY_DTYPE
from .shard import DEFAULT_COMPRESSOR, Compressor, RowSequence, write_shard

FRAME_ATTRIBUTES = ("image_hash", "size", "window", "valid_pixels", "per_metre")
"""Fields of `FrameMaps` that are stored under these names."""
MAX_BUFFERED_BYTES = 1 << 27
"""A job writes its maps when they reach this size."""


def get_maps_directory(dataset: str, backbone: ModelId) -> str:
    return f"maps/{dataset}/{backbone.fingerprint}"


def get_views_directory(dataset: str, backbone: ModelId) -> str:
    return f"views/{dataset}/{backbone.fingerprint}"


def get_features_directory(dataset: str) -> str:
    return f"features/{dataset}"


def get_text_directory(encoder: ModelId) -> str:
    return f"text/{encoder.fingerprint}"


@dataclass(frozen=True)
class FrameMaps:
    """One row of a shard of frames or views."""

    key: bytes
    y: np.ndarray
    """float16, with the shape of `depth`."""
    depth: np.ndarray
    """uint16 or float32 (h, w) over `window`, in units of 1 / `per_metre` metres; 0 where invalid."""
    oracle: np.ndarray
    """float64 (2,): alpha and beta of Eq. 9, NaN with no valid pixel."""
    sketch: np.ndarray
    """float32 (3, 1024)."""
    features: dict[str, np.ndarray]
    """float32 (D,) each."""
    image_hash: str
    size: tuple[int, int]
    """Height and width of the whole image."""
    window: tuple[int, int, int, int]
    """Top, bottom, left and right of the backbone's input, in image pixels."""
    valid_pixels: int
    per_metre: float
    view_attributes: dict[str, Any] = field(default_factory=dict)
    """Further JSON values that only views have."""


def write_maps(
    storage: Storage,
    directory: str,
    frames: Iterable[FrameMaps],
    precision: str,
    compressor: Compressor = DEFAULT_COMPRESSOR,
) -> list[str]:
    """Write `frames` in one shard for each shape and dtype of depth map. Return the shards' paths."""
    paths = []
    for group in _group_by_shape(frames):
        arrays: dict[str, RowSequence] = {"key": _encode_keys([frame.key for frame in group])}
        for name in ("y", "depth", "oracle", "sketch"):
            arrays[name] = [getattr(frame, name) for frame in group]
        for name in group[0].features:
            arrays[f"features/{name}"] = [frame.features[name] for frame in group]
        attributes: dict[str, Any] = {name: [getattr(frame, name) for frame in group] for name in FRAME_ATTRIBUTES}
        attributes |= {name: [frame.view_attributes[name] for frame in group] for name in group[0].view_attributes}
        group.clear()
        paths.append(write_shard(storage, directory, arrays, attributes | {"precision": precision}, compressor))
    return paths


def _group_by_shape(frames: Iterable[FrameMaps]) -> Iterator[list[FrameMaps]]:
    groups: dict[Any, list[FrameMaps]] = {}
    buffered_bytes = 0
    for frame in frames:
        groups.setdefault((frame.depth.shape, frame.depth.dtype), []).append(frame)
        buffered_bytes += frame.y.nbytes + frame.depth.nbytes
        if buffered_bytes >= MAX_BUFFERED_BYTES:
            yield from groups.values()
            groups, buffered_bytes = {}, 0
    yield from groups.values()


def write_text(
    storage: Storage, directory: str, keys: np.ndarray, embeddings: np.ndarray, truncated: np.ndarray, probe: np.ndarray
) -> str:
    """Write float16 `embeddings` (N, D), the bool mask `truncated` and the reference caption's float32 `probe` (D,)."""
    arrays = {"key": _encode_keys(keys), "embedding": embeddings, "cut": truncated, "probe": probe[None]}
    return write_shard(storage, directory, arrays, {})


def _encode_keys(keys: Sequence[bytes] | np.ndarray) -> np.ndarray:
    return np.array(keys, KEY_DTYPE).view(np.uint8).reshape(-1, KEY_DTYPE.itemsize)
