"""Inverse-depth maps that were computed outside depthcal (`extract --relative-depth`)."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..data import Split, depth_io, load_depth
from ..data.geometry import resize_map
from ..errors import DepthcalError
from .image_names import list_files, match_image_names

SUFFIXES = sorted(depth_io.DEPTH_SUFFIXES, key=".png".__eq__)
"""PNG is last, because a PNG beside another file of the same name is usually its preview."""
CHECKED_FRAME_COUNT = 16
MAX_CHECKED_PIXELS = 10_000


def find_relative_depth(splits: Sequence[Split], directory: Path) -> list[list[Path]]:
    """Return each split's map files. Raise `DepthcalError` if any is missing, or if they contain depth."""
    if not directory.is_dir():
        raise DepthcalError(f"--relative-depth {directory} is not a directory.")
    names = list_files(directory, SUFFIXES)
    matches = match_image_names(splits, names, SUFFIXES, directory)
    paths = [[directory / name for name in split_names] for split_names in matches]
    for split, split_paths in zip(splits, paths, strict=True):
        _check_direction(split, split_paths)
    return paths


def load_relative_depth(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Return a map as float32 of `shape`. Pixels that are not finite get the smallest value, which is the farthest."""
    values = depth_io.read_array(path, "disparity").astype(np.float32, copy=False)
    (height, width), is_finite = values.shape, np.isfinite(values)
    if (height - width) * (shape[0] - shape[1]) < 0:
        raise DepthcalError(
            f"{path} is {width}x{height}, but its frame is {shape[1]}x{shape[0]}. Compute the map on the upright image."
        )
    finite_values = values[is_finite]
    if not finite_values.size or finite_values.min() == finite_values.max():
        raise DepthcalError(f"{path} is constant or has no finite value. Compute the map again.")
    return resize_map(np.where(is_finite, values, finite_values.min()), shape)


def _check_direction(split: Split, paths: Sequence[Path]) -> None:
    """Compare a sample of the maps with the ground truth, by rank correlation."""
    correlations = {}
    for i in range(0, len(paths), -(-len(paths) // CHECKED_FRAME_COUNT)):
        with suppress(DepthcalError):  # extraction lists unreadable frames
            depth = load_depth(split, split.frames[i]).values
            values, valid = load_relative_depth(paths[i], depth.shape), depth > 0
            stride = 1 + np.count_nonzero(valid) // MAX_CHECKED_PIXELS
            ranks = [np.unique(x[valid][::stride], return_inverse=True)[1] for x in (values, depth)]
            if all(rank.any() for rank in ranks):
                correlations[paths[i]] = float(np.corrcoef(ranks[0], ranks[1])[0, 1])
    inverted = [path for path, correlation in correlations.items() if correlation > 0]
    if 2 * len(inverted) > len(correlations):
        raise DepthcalError(
            f"{len(inverted)} of {len(correlations)} sampled maps of {split.dataset}/{split.name}, such as "
            f"{inverted[0]}, increase with distance. --relative-depth takes inverse depth, where nearer is larger. "
            "Save 1 / depth instead."
        )
