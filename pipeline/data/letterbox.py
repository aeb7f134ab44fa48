"""Detection of the uniform bars that pad a picture to another aspect ratio (letterbox and pillarbox)."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

type ContentBox = tuple[int, int, int, int]
"""(left, top, right, bottom) of the picture inside the bars, in pixels. `right` and `bottom` are exclusive."""

_SAMPLE_COUNT = 256
"""Pixels sampled along each row or column."""
_NOISE_LEVEL = 12
"""The luma deviation that compression causes within a bar."""
_CRITERIA = ((_NOISE_LEVEL, 0.5), (2, 0.5), (2, 0.1))
"""A row belongs to the picture if its luma deviates by more than the first value, over the second as a fraction of its
length. The first pair tolerates noise and subtitles in the bars; the others separate a dark picture from clean bars."""
_MAX_BLACK_LUMA = 24
_RINGING_WIDTH = 8
"""Lossy codecs spread an edge over one transform block."""
_MIN_CONTENT_FRACTION, _MIN_CONTENT_SIDE = 0.15, 16
_MIN_BLACK_BAR_FRACTION, _MIN_GREY_BAR_FRACTION = 0.01, 0.04
"""Thin white borders, such as NYUv2's, are left to the backbone's preprocessing."""
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class _Bar(NamedTuple):
    thickness: int
    edge_fraction: float
    """The fraction of the inner edge along which the picture differs from the bar."""


def find_content_box(pixels: np.ndarray) -> ContentBox | None:
    """Return the box inside the bars of a uint8 (H, W, 3) image, or None if it has no bars.

    Bars come in opposite pairs and end at a straight, sharp edge. The dark regions of a night scene do not.
    """
    height, width = pixels.shape[:2]
    columns = pixels.swapaxes(0, 1)
    top, bottom = _find_bar_pair(pixels)
    left, right = _find_bar_pair(columns[:, top : height - bottom])
    if left and not top:  # wide side bars hide most of a horizontal edge
        top, bottom = _find_bar_pair(pixels[:, left : width - right])
    return (left, top, width - right, height - bottom) if left or top else None


def find_initial_content_box(frames: Iterable[np.ndarray]) -> ContentBox | None:
    """Return the first content box in `frames`. Stop at the first frame whose borders rule out bars."""
    for pixels in frames:
        box = find_content_box(pixels)
        if box or all(_get_bar_luma(view) is None for view in (pixels, pixels.swapaxes(0, 1))):
            return box
    return None


def track_content_box(pixels: np.ndarray, previous_box: ContentBox | None) -> ContentBox | None:
    """Return a video frame's content box. `previous_box` is kept through dark frames and small detection noise."""
    box = find_content_box(pixels)
    if previous_box is None:
        return box
    if box is not None:
        return box if np.abs(np.subtract(box, previous_box)).max() > _RINGING_WIDTH else previous_box
    left, top, right, bottom = previous_box
    bars = [bar for bar in (pixels[:top], pixels[bottom:], pixels[:, :left], pixels[:, right:]) if bar.size]
    luma = np.concatenate([(bar[::2, ::2] @ _LUMA_WEIGHTS).ravel() for bar in bars])
    return previous_box if np.mean(np.abs(luma - np.median(luma)) <= _NOISE_LEVEL) > 0.95 else None


def _sample_luma(rows: np.ndarray) -> np.ndarray:
    return rows[:, :: max(1, rows.shape[1] // _SAMPLE_COUNT)] @ _LUMA_WEIGHTS


def _get_bar_luma(pixels: np.ndarray) -> float | None:
    """Return the luma of the first and last row if both have the same neutral colour throughout."""
    border = pixels[[0, -1], :: max(1, pixels.shape[1] // _SAMPLE_COUNT)]
    luma = border @ _LUMA_WEIGHTS
    bar_luma = float(np.median(luma))
    is_uniform = np.mean(np.abs(luma - bar_luma) <= _NOISE_LEVEL) >= 0.98
    return bar_luma if is_uniform and np.ptp(border.mean(axis=(0, 1))) <= _NOISE_LEVEL else None


def _find_bar_pair(pixels: np.ndarray) -> tuple[int, int]:
    """Return the thickness of the bars at the start and the end of axis 0, or (0, 0)."""
    bar_luma, size = _get_bar_luma(pixels), len(pixels)
    if bar_luma is None:
        return 0, 0
    luma = _sample_luma(pixels)
    is_black = bar_luma <= min(_MAX_BLACK_LUMA, float(np.median(luma)) + 1)
    min_thickness = size * (_MIN_BLACK_BAR_FRACTION if is_black else _MIN_GREY_BAR_FRACTION)
    deviation = np.abs(luma - bar_luma)
    for tolerance, min_fraction in _CRITERIA:
        pair = _match_bars(deviation, tolerance, min_fraction, is_black)
        if min(pair) >= min_thickness and size - sum(pair) >= max(_MIN_CONTENT_SIDE, _MIN_CONTENT_FRACTION * size):
            return pair
    return 0, 0


def _match_bars(deviation: np.ndarray, tolerance: int, min_fraction: float, is_black: bool) -> tuple[int, int]:
    """Accept two centred bars on moderate evidence, and any other arrangement only on strong evidence."""
    first, last = (_measure_bar(view, tolerance, min_fraction) for view in (deviation, deviation[::-1]))
    if first and last:
        is_centred = abs(first.thickness - last.thickness) <= 2
        edge_fraction = min(first.edge_fraction, last.edge_fraction)
        if (is_centred and (is_black or edge_fraction > 0.8)) or (is_black and edge_fraction > 0.9):
            return first.thickness, last.thickness
    # A dark region of the picture can hide one bar's edge. That bar then mirrors the visible one.
    for bar, opposite in ((first, deviation[::-1]), (last, deviation)):
        if is_black and bar and bar.edge_fraction > 0.9 and np.mean(opposite[: bar.thickness] <= tolerance) > 0.99:
            return bar.thickness, bar.thickness
    return 0, 0


def _measure_bar(deviation: np.ndarray, tolerance: int, min_fraction: float) -> _Bar | None:
    """Measure the bar at the start of axis 0. `deviation` is each sampled pixel's luma distance from the bar's."""
    picture_fraction = np.mean(deviation > tolerance, axis=1)
    start = int(np.argmax(picture_fraction > min_fraction))
    if start < 2 or start + 2 * _RINGING_WIDTH > len(deviation):
        return None
    profile = deviation.mean(axis=1)
    steps = np.diff(profile[start - 1 : start + _RINGING_WIDTH])
    end = start + int(np.argmax(steps >= 0.5 * steps.max()))
    step = profile[end + 1] - profile[end - 2]
    is_sharp = step >= max(8 * min_fraction, 0.6 * profile[end + 2 : end + _RINGING_WIDTH].mean())
    is_straight = picture_fraction[max(0, start - _RINGING_WIDTH) : start - 1].min() < 0.03 and (
        profile[end - 2] < 0.15 * step
    )
    if is_sharp and is_straight and picture_fraction[:start].mean() < 0.1:
        return _Bar(end, float(picture_fraction[end + 1]))
    return None
