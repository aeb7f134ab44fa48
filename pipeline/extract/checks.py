"""Consistency checks of extracted splits."""

import logging
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..data.types import SPLITS
from ..errors import DepthcalError
from ..store import CachedSplit, Entry
from ..store.cache import open_entry

log = logging.getLogger(__name__)

INVERTED_CORRELATION, INVERTED_FRACTION, MIN_INVERTED_FRAMES = 0.7, 0.8, 3
"""A group is inverted if Y correlates with depth by more than this, in at least this fraction and count of frames."""


def check_depth_direction(split: CachedSplit) -> None:
    """Raise `DepthcalError` if a group's ground truth increases towards the camera, as disparity does."""
    frame_counts: Counter[str] = Counter()
    inverted_files: dict[str, list[str]] = defaultdict(list)
    for part in split.iterate_parts():
        frame_counts.update(group for group, count in zip(part.groups, part.valid_pixels, strict=True) if count)
        if not len(candidates := np.flatnonzero(part.oracle[:, 0] < 0)):
            continue
        y, metres, weights = part.read_sketches()[:, candidates].astype(np.float64)
        for i in candidates[_compute_correlation(y, metres, weights) > INVERTED_CORRELATION]:
            inverted_files[part.groups[i]].append(part.depth_files[i])
    for group, files in inverted_files.items():
        if len(files) >= max(MIN_INVERTED_FRAMES, INVERTED_FRACTION * frame_counts[group]):
            raise DepthcalError(
                f"In {len(files):,} of the {frame_counts[group]:,} frames of group {group!r} in "
                f"{split.entry.dataset}/{split.entry.split}, the depth files have larger values for nearer surfaces: "
                f"{', '.join(files[:3])}{', ...' * (len(files) > 3)} under {split.root}. They appear to contain "
                "disparity or inverse depth. Convert them to depth (focal length x baseline / disparity), or remove "
                "them from the list."
            )


def _compute_correlation(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's weighted Pearson correlation, or 0 for a constant row. Each row of `weights` sums to 1."""
    first, second = (values - (values * weights).sum(1, keepdims=True) for values in (first, second))
    variance_product = (weights * first**2).sum(1) * (weights * second**2).sum(1)
    return (weights * first * second).sum(1) / np.sqrt(variance_product).clip(1e-12)


def warn_of_overlap(url: str, entry: Entry) -> None:
    """Warn if a test image has the same pixels as an image in another cached split of the data set."""
    splits = {}
    for name in SPLITS:
        with suppress(DepthcalError):  # a missing or unreadable split cannot leak
            splits[name] = open_entry(url, replace(entry, split=name))
    if (test := splits.pop("test", None)) is None or not splits:
        return
    test_keys = test.read_image_keys()
    for name, split in splits.items():
        shared, test_indices, other_indices = np.intersect1d(test_keys, split.read_image_keys(), return_indices=True)
        if len(shared):
            log.warning(
                f"{len(shared):,} of {entry.dataset}'s test images are also in {name}, which invalidates its scores: "
                f"{test.images[test_indices[0]]} has the same pixels as {split.images[other_indices[0]]}. "
                "Remove them from one split."
            )
