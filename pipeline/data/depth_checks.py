"""Checks that stop a run on a wrong depth scale or on mixed units, before any model is loaded."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..errors import DepthcalError
from ..utils.concurrency import map_in_threads
from .geometry import resize_nearest
from .paths import split_member
from .types import Depth, Frame, Split

log = logging.getLogger(__name__)

PLAUSIBLE_MEDIAN_RANGE = (0.05, 150.0)
"""Metres. A recording whose median depth is outside this range has a wrong depth scale."""
PLAUSIBLE_FRAME_RANGE = (0.03, 200.0)
"""Metres. A frame with 95% of its depth on one side of this range has a wrong depth scale."""
SAMPLE_SIZE = 200
SMALL_SAMPLE_SIZE = 7
"""For public data sets and bags, whose frames all have one unit."""
MIN_UNIT_RATIO = 2.5
"""Smaller than the ratio of any two common units, of which 1000 and 256 per metre are the closest."""
MAX_MEDIAN_GAP = 6.0
"""A larger ratio between consecutive sorted frame medians of one recording means two units."""

_THUMBNAIL_SIDE = 96
_MIN_VALID_PIXELS = 16


@dataclass(frozen=True)
class _DepthSample:
    """A subsampled depth map."""

    index: int
    frame: Frame
    metres: np.ndarray
    """float32 (H, W) with NaN for missing depth."""
    quantiles: tuple[float, float, float] | None
    """The 5th, 50th and 95th percentile in metres, or None if there is too little depth."""
    per_metre: float
    value_step: int
    """The greatest common divisor of integer values, or 0 if they are too few to show one."""

    @property
    def median(self) -> float:
        assert self.quantiles
        return self.quantiles[1]


def check_frame_range(depth: Depth, name: object) -> None:
    """Raise if nearly all of `depth` is implausibly near or far, as one file in another unit is."""
    if (quantiles := _compute_quantiles(_subsample_metres(depth))) and _is_implausible(quantiles):
        raise DepthcalError(
            f"{name} has a median depth of {quantiles[1]:.4g} m at a depth scale of {depth.per_metre:g}. Convert it to "
            "the unit of the other frames, or state its depth_scale in a manifest."
        )


def check_depth_sample(split: Split, read_depth: Callable[[Frame], Depth]) -> list[Frame]:
    """Check evenly spaced frames of `split`, separately for each group, and return those that were readable.

    Raises:
        DepthcalError: No sampled frame is readable, the depth scale is implausible, or a recording mixes units.
            A few unreadable frames are no error here, because extraction lists them.
    """
    is_custom = split.standard is None
    errors: list[DepthcalError] = []

    def read_sample(index: int) -> _DepthSample | None:
        try:
            return _make_sample(index, frame := split.frames[index], read_depth(frame))
        except DepthcalError as error:
            errors.append(error)
            return None

    size = SAMPLE_SIZE if is_custom and not split_member(split.frames[0].depth)[1] else SMALL_SAMPLE_SIZE
    indices = np.unique(np.linspace(0, len(split.frames) - 1, size).round().astype(int)).tolist()
    if not (readable := [sample for sample in map_in_threads(read_sample, indices) if sample]):
        read_depth(split.frames[0])
        raise errors[0]
    groups: dict[str, list[_DepthSample]] = defaultdict(list)
    for sample in readable:
        if sample.quantiles:
            groups[sample.frame.group if is_custom else ""].append(sample)
    for samples in groups.values():
        if is_custom:
            _check_single_unit(split, samples, read_sample)
        _check_median(split, samples)
    if is_custom and groups:
        median = np.median([sample.median for samples in groups.values() for sample in samples])
        coverage = np.mean([np.isfinite(sample.metres).mean() for sample in readable])
        message = "%s %s: median depth %.3g m, and %.0f%% of pixels have depth, in a sample of %d frames."
        log.info(message, split.dataset, split.name, median, 100 * coverage, len(readable))
    return [sample.frame for sample in readable]


def _subsample_metres(depth: Depth) -> np.ndarray:
    stride = math.ceil(max(depth.values.shape) / _THUMBNAIL_SIDE)
    values = depth.values[::stride, ::stride]
    return np.where(values > 0, values / np.float32(depth.per_metre), np.float32("nan"))


def _compute_quantiles(metres: np.ndarray) -> tuple[float, float, float] | None:
    values = np.sort(metres[np.isfinite(metres)])
    if values.size and (below_maximum := values[values < values[-1]]).size >= _MIN_VALID_PIXELS:
        values = below_maximum  # renderers fill the sky with one large value
    if values.size < min(_MIN_VALID_PIXELS, metres.size):
        return None
    low, median, high = (float(values[int(fraction * values.size)]) for fraction in (0.05, 0.5, 0.95))
    return low, median, high


def _is_implausible(quantiles: tuple[float, float, float]) -> bool:
    return quantiles[2] < PLAUSIBLE_FRAME_RANGE[0] or quantiles[0] > PLAUSIBLE_FRAME_RANGE[1]


def _make_sample(index: int, frame: Frame, depth: Depth) -> _DepthSample:
    metres = _subsample_metres(depth)
    distinct = np.unique(depth.values[::4, ::4]) if depth.values.dtype.kind == "u" else ()
    value_step = int(np.gcd.reduce(distinct)) if len(distinct) > 50 else 0
    return _DepthSample(index, frame, metres, _compute_quantiles(metres), depth.per_metre, value_step)


def _check_median(split: Split, samples: list[_DepthSample]) -> None:
    sample = sorted(samples, key=lambda sample: sample.median)[len(samples) // 2]
    if not PLAUSIBLE_MEDIAN_RANGE[0] <= sample.median <= PLAUSIBLE_MEDIAN_RANGE[1]:
        raise DepthcalError(
            f"With a depth scale of {sample.per_metre:g}, the median depth of {split.dataset} {split.name} would be "
            f"{sample.median:.4g} m: {split.root / sample.frame.depth} holds values near "
            f"{sample.median * sample.per_metre:.4g}. Set --depth-scale to the stored value of one metre: 1000 for "
            "millimetres, 1 for metres. If recordings differ, state depth_scale in the intrinsics.json of each."
        )


def _check_single_unit(
    split: Split, samples: list[_DepthSample], read_sample: Callable[[int], _DepthSample | None]
) -> None:
    """Look for two clusters of frame medians, and for consecutive frames that show one scene at two scales."""
    ordered = sorted(samples, key=lambda sample: sample.median)
    for count in range(1, len(ordered)):
        if _are_in_different_units(ordered[:count], ordered[count:]):
            raise _make_mixed_units_error(split, ordered[:count], ordered[count:])
    for first, second in pairwise(samples):
        while second.index - first.index > 1 and _get_median_ratio(first, second) >= MIN_UNIT_RATIO:
            if not (middle := read_sample((first.index + second.index) // 2)) or not middle.quantiles:
                break
            is_in_first_half = _get_median_ratio(first, middle) > _get_median_ratio(middle, second)
            first, second = (first, middle) if is_in_first_half else (middle, second)
        if _get_median_ratio(first, second) >= MIN_UNIT_RATIO and _are_proportional(first.metres, second.metres):
            threshold = math.sqrt(first.median * second.median)
            located = sorted({s.index: s for s in (first, second, *samples)}.values(), key=lambda s: s.median)
            near = [sample for sample in located if sample.median < threshold]
            raise _make_mixed_units_error(split, near, located[len(near) :])
    for near_sample, far_sample in pairwise(ordered):
        if far_sample.median >= MIN_UNIT_RATIO * near_sample.median:
            message = "%s has a median depth of %.3g m, and %s has %.3g m. Check that both are in the same unit."
            log.warning(message, near_sample.frame.depth, near_sample.median, far_sample.frame.depth, far_sample.median)
            break


def _are_in_different_units(near: list[_DepthSample], far: list[_DepthSample]) -> bool:
    """Return whether the gap between two sets of frames, each sorted by median, is a change of unit."""
    assert near[-1].quantiles and far[0].quantiles
    if (gap := far[0].median / near[-1].median) < 1.5:
        return False
    if _is_implausible(near[-1].quantiles) != _is_implausible(far[0].quantiles) and gap >= MAX_MEDIAN_GAP:
        return True
    if all(sample.value_step == 1 for sample in near) and all(sample.value_step in (4, 5, 10) for sample in far):
        return True  # the far frames were multiplied by a constant
    # A few near frames can be an occluded lens, and a far frame with near pixels is a view along a corridor.
    is_large_cluster = min(len(near), len(far)) > 0.02 * (len(near) + len(far))
    gaps = np.median([s.quantiles for s in far], axis=0) / np.median([s.quantiles for s in near], axis=0)
    return gap >= MAX_MEDIAN_GAP and is_large_cluster and bool(gaps.min() >= MIN_UNIT_RATIO)


def _get_median_ratio(first: _DepthSample, second: _DepthSample) -> float:
    return max(first.median / second.median, second.median / first.median)


def _are_proportional(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the ratio of two maps varies much less than either map does."""
    second = resize_nearest(second, first.shape)
    is_shared = np.isfinite(first * second)
    if is_shared.sum() < _MIN_VALID_PIXELS:
        return False
    logs = np.log([first[is_shared], second[is_shared], (first / second)[is_shared]])
    *spreads, ratio_spread = np.abs(logs - np.median(logs, axis=1, keepdims=True)).mean(axis=1)
    return bool(ratio_spread < min(spreads) / 3)


def _make_mixed_units_error(split: Split, near: list[_DepthSample], far: list[_DepthSample]) -> DepthcalError:
    def format_samples(samples: Sequence[_DepthSample]) -> str:
        names = [f"{sample.frame.depth} ({sample.median:.3g} m)" for sample in sorted(samples, key=lambda s: s.index)]
        return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)

    minority, majority = sorted((far, near), key=len)
    return DepthcalError(
        f"The depth files of one recording in {split.root} have mixed units. By median depth, these differ from the "
        f"others:\n  {format_samples(minority)}\nThe others are like:\n  {format_samples(majority)}\n"
        "Convert them to one unit, or state each frame's depth_scale in a manifest. If the values are right, "
        "these are different scenes: put them in separate directories or manifest groups."
    )
