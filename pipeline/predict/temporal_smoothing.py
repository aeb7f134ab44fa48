"""Cut detection and temporal smoothing of the metric scale, for video."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..errors import DepthcalError
from .prediction import Prediction

_THUMBNAIL_SIZE = (64, 48)
"""Frames are compared at this width and height."""

_CUT_MIN_CHANGE, _CUT_MIN_RATIO = 10, 2.5
"""At a cut the median pixel changes by this many levels of 255, and by this multiple of the recent change."""

_DARK_LEVEL = 25
"""A shot whose first frame has a lower mean is a fade from black, and restarts once it is bright."""

_NOISE_LEVEL, _MIN_GRADIENT = 4, 12
"""A pixel is unchanged within the first many levels. It can show motion if a neighbour differs by the second."""

_FIT_SECONDS, _HOLD_SECONDS, _RELEASE_SECONDS = 1.5, 10.0, 0.15
"""Time constants of the linear fit, of holding a static camera's scale, and of releasing a held scale."""

_MAX_LOG_CORRECTION = math.log(1.5)


def create_thumbnail(image: np.ndarray) -> np.ndarray:
    """Return a uint8 (H, W, 3) frame as float32 at the size at which frames are compared."""
    return np.asarray(Image.fromarray(image).resize(_THUMBNAIL_SIZE, Image.Resampling.BOX), dtype=np.float32)


class CutDetector:
    """Finds the frames that start a shot."""

    def __init__(self) -> None:
        self._previous: np.ndarray | None = None
        self._recent_change = 0.0
        self._started_dark = False

    def detect_cut(self, thumbnail: np.ndarray) -> bool:
        """Return whether the next frame starts a shot. A fast pan changes every frame equally, so it is not a cut."""
        previous = self._previous
        change = 0.0 if previous is None else float(np.median(np.abs(thumbnail - previous).mean(axis=2)))
        is_cut = previous is None or change > max(_CUT_MIN_CHANGE, _CUT_MIN_RATIO * self._recent_change)
        is_cut = is_cut or bool(self._started_dark and thumbnail.mean() > 2 * _DARK_LEVEL)
        if is_cut:
            self._started_dark = bool(thumbnail.mean() < _DARK_LEVEL)
        self._previous, self._recent_change = thumbnail, max(change, 0.8 * self._recent_change)
        return is_cut


class _Keyframe(NamedTuple):
    """The last frame that showed motion."""

    thumbnail: np.ndarray
    log_depth: np.ndarray
    level: float


class ScaleSmoother:
    """Smooths the metric scale within one shot. Alpha and beta are not smoothed, since they cancel jumps in Y.

    The shot's level is its log depth relative to the first frame. It is tracked through the median change over the
    pixels, so an object that enters does not move it. A recursive least-squares line through the recent levels follows
    constant motion with no lag. While the image is static, the level is held.
    """

    def __init__(self, frame_interval: float) -> None:
        """`frame_interval` is the time between frames in seconds."""
        self._frame_interval, self._frame_count = frame_interval, 0
        self._fitted_level = self._slope = self._hold_offset = 0.0
        self._keyframe: _Keyframe | None = None

    def smooth_scale(self, prediction: Prediction, thumbnail: np.ndarray) -> Prediction:
        """Return the next frame's `prediction` with its scale corrected. `thumbnail` is of the frame's content."""
        rows, columns = (
            np.linspace(extent.start, extent.stop, 2 * count, endpoint=False)[1::2].astype(np.intp)
            for extent, count in zip(prediction.content_slices, thumbnail.shape, strict=False)
        )
        grid = np.ix_(rows, columns)
        log_depth = np.log(np.where(prediction.out_of_range[grid], np.nan, prediction.depth[grid]))
        keyframe = self._keyframe or _Keyframe(thumbnail, log_depth, 0.0)

        is_unchanged = np.abs(thumbnail - keyframe.thumbnail).max(axis=2) <= _NOISE_LEVEL
        is_textured = 2 * np.abs(np.gradient(keyframe.thumbnail, axis=(0, 1))).max(axis=(0, 3)) > _MIN_GRADIENT
        is_static = self._keyframe is not None and is_textured.any() and is_unchanged[is_textured].mean() > 0.7
        changes = (log_depth - keyframe.log_depth)[is_unchanged if is_static else ...]
        changes = changes[np.isfinite(changes)]
        level = keyframe.level + (float(np.median(changes)) if changes.size else 0.0)

        level_step = self._update_line(level)
        if is_static:
            self._hold_offset = (self._hold_offset - level_step) * math.exp(-self._frame_interval / _HOLD_SECONDS)
        else:
            self._hold_offset *= math.exp(-self._frame_interval / _RELEASE_SECONDS)
            self._keyframe = _Keyframe(thumbnail, log_depth, level)
        correction = np.clip(self._fitted_level + self._hold_offset - level, -_MAX_LOG_CORRECTION, _MAX_LOG_CORRECTION)
        factor = math.exp(correction)
        return replace(prediction.scale_depth(factor), smoothing_factor=factor)

    def _update_line(self, level: float) -> float:
        """Add `level` with the gains of a least-squares line through n points. Return the fitted level's change."""
        self._frame_count += 1
        n = min(self._frame_count, max(2, _FIT_SECONDS / self._frame_interval))
        innovation = level - self._fitted_level - self._slope
        level_step = self._slope + innovation * 2 * (2 * n - 1) / (n * (n + 1))
        self._fitted_level += level_step
        self._slope += innovation * 6 / (n * (n + 1))
        return level_step


class ShotTracker:
    """The state that a video carries between frames. Call `start_frame` and then `finish_frame` for each."""

    def __init__(self, fps: float) -> None:
        if not 0 < fps < math.inf:
            raise DepthcalError(f"`fps` must be a positive number of frames per second; got {fps}.")
        self._frame_interval = 1 / fps
        self._cut_detector, self._smoother = CutDetector(), ScaleSmoother(self._frame_interval)
        self._first_prediction: Prediction | None = None

    @property
    def caption(self) -> str | None:
        """The caption of the current shot, or None until its first frame is finished."""
        return self._first_prediction.caption if self._first_prediction else None

    def start_frame(self, content: np.ndarray) -> None:
        """Take the next frame's uint8 (H, W, 3) pixels, without letterbox bars. A cut resets the state."""
        self._thumbnail = create_thumbnail(content)
        if self._cut_detector.detect_cut(self._thumbnail):
            self._smoother, self._first_prediction = ScaleSmoother(self._frame_interval), None

    def finish_frame(self, prediction: Prediction) -> Prediction:
        """Return the frame's `prediction` with a smoothed scale, and with the shot's camera if that is estimated."""
        first = self._first_prediction = self._first_prediction or prediction
        camera = prediction.camera
        if camera.source == first.camera.source == "guess" and prediction.image.shape == first.image.shape:
            camera = first.camera
        smoothed = self._smoother.smooth_scale(prediction, self._thumbnail)
        return replace(smoothed, camera=camera, starts_shot=first is prediction)
