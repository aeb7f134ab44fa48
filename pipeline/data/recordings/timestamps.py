"""Timestamps in file names, and the pairing of two streams by time."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

TOLERANCE_RANGE = (0.02, 0.05)
"""Seconds. Two frames pair within half the period of the faster stream, clamped to this range."""
_MIN_TICKS_PER_FRAME = 8
"""Integers of unknown unit with a smaller step are frame numbers, which pair only if they are equal."""

_DATE_TIME = re.compile(r"((?:19|20)\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)(?:[-_.](\d+))?(?!\d)")
_COUNTER_AND_MICROSECONDS = re.compile(r"\d{7}-(\d{12})$")
_LAST_NUMBER = re.compile(r"(?:\d{9,10}_\d{6,9}|\d+\.\d+|\d+)(?!.*\d{3})")


class FileTimestamp(NamedTuple):
    """A timestamp in a file name."""

    series: str
    """The rest of the name. Files pair only within one series."""
    value: float
    is_in_seconds: bool
    """False if the unit is unknown."""


def parse_timestamp(name: str) -> FileTimestamp | None:
    """Return the date and time, or else the last number, in a lower-case file name without its suffix."""
    if match := _COUNTER_AND_MICROSECONDS.search(name):  # Redwood and SUN3D
        return FileTimestamp(name[: match.start()], int(match[1]) / 1e6, True)
    if (match := _DATE_TIME.search(name)) and not name[: match.start()][-1:].isdigit() and match[7]:
        with suppress(ValueError):
            year, month, day, hour, minute, second = map(int, match.groups()[:6])
            seconds = datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
            return FileTimestamp(name[: match.start()] + name[match.end() :], seconds + float(f"0.{match[7]}"), True)
    if not (match := _LAST_NUMBER.search(name)):
        return None
    value, series = float(match[0].replace("_", ".")), name[: match.start()] + name[match.end() :]
    for ticks_per_second in (1, 1e3, 1e6, 1e9):
        if 1e9 <= value / ticks_per_second < 4e9:  # a Unix time
            return FileTimestamp(series, value / ticks_per_second, True)
    return FileTimestamp(series, value, False)


def pair_by_time(
    image_times: Sequence[float] | np.ndarray, depth_times: Sequence[float] | np.ndarray, *, in_seconds: bool = True
) -> list[tuple[int, int]]:
    """Return the (image index, depth index) of frames that are each other's nearest in time, in image order."""
    images, depths = np.asarray(image_times, float), np.asarray(depth_times, float)
    if not (images.size and depths.size):
        return []
    steps = [np.diff(np.unique(times)) for times in (images, depths)]
    half_period = min((float(np.median(step)) / 2 for step in steps if step.size), default=0.0)
    if in_seconds:
        tolerance = float(np.clip(half_period, *TOLERANCE_RANGE))
    else:
        is_counter = 2 * half_period < _MIN_TICKS_PER_FRAME and not np.any(images % 1)
        tolerance = 0.0 if is_counter else half_period
    nearest_depths, nearest_images = _find_nearest(depths, images), _find_nearest(images, depths)
    is_mutual = nearest_images[nearest_depths] == np.arange(images.size)
    indices = np.flatnonzero(is_mutual & (np.abs(depths[nearest_depths] - images) <= tolerance))
    return list(zip(indices.tolist(), nearest_depths[indices].tolist(), strict=True))


def _find_nearest(values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of `values` for each query."""
    unique_values, first_indices = np.unique(values, return_index=True)
    return first_indices[np.searchsorted((unique_values[1:] + unique_values[:-1]) / 2, queries)]
