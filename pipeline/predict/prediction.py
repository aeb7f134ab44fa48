"""The result for one image: metric depth, its prediction interval, and the inputs that produced it."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch

from ..errors import DepthcalError
from ..kernels import compute_half_width, metric_depth
from .camera import Intrinsics
from .measurement import Measurement, estimate_distance, estimate_length

Pixel = tuple[float, float]
"""(column, row) in the upright image, from the top left."""

SKY_RATIO = 0.01
"""A pixel is sky if its Y is at most this fraction of the image's mean Y, and if `MIN_SKY_DEPTH` holds."""
MIN_SKY_DEPTH = 100.0
"""Metres. Keeps the background of a close-up, which can be 100 times further away than its subject."""


@dataclass(frozen=True)
class Alignment:
    """How another model's map was fitted: metric inverse depth = scale * map + shift, before any known distances."""

    source: str
    """"relative_depth" for the caller's map, else the source of the backbone that computed it."""
    scale: float
    shift: float
    correlation: float
    """Agreement of the map's gradients with those of the heads' own prediction, from -1 to 1."""
    residual: float
    """Median absolute difference from the heads' own prediction, in log depth."""


@dataclass(frozen=True)
class KnownFit:
    """How known distances and lengths were fitted."""

    point_count: int
    inlier_count: int
    length_count: int
    residual: float
    """Median absolute log ratio of the known values to the fitted prediction."""


@dataclass(frozen=True, eq=False)
class Prediction:
    """Metric depth for one image. Every map has the upright image's size."""

    image: np.ndarray = field(repr=False)
    """uint8 (H, W, 3)."""
    relative: np.ndarray = field(repr=False)
    """Relative inverse depth Y, float32 (H, W): the backbone's, or the aligned model's."""
    alpha: float
    beta: float
    spread: tuple[float, float, float]
    """The 90% interval is depth * exp(-+ w), with w = spread[0] + spread[1] * depth + spread[2] / depth."""
    trusted_range: tuple[float, float]
    """Minimum and maximum depth in metres that the heads were trained on."""
    novelty: float
    """Out-of-distribution score. Above 1, the image is unlike the heads' training data."""
    camera: Intrinsics
    caption: str | None
    caption_cut: bool = False
    """Whether the text encoder truncated the caption."""
    pinned: Literal["scale", "scale and shift"] | None = None
    """Which parameters were fitted to known distances and lengths."""
    models: dict[str, Any] = field(default_factory=dict)
    """The heads and the frozen models that were used, as JSON values."""
    focal_used: bool = False
    """Whether the heads' depth depends on a given or EXIF focal length."""
    content_box: tuple[int, int, int, int] | None = None
    """(left, top, right, bottom) of the picture inside letterbox bars. None if there are no bars."""
    alignment: Alignment | None = None
    known_fit: KnownFit | None = None
    starts_shot: bool = False
    """Set by `Predictor.stream` on the first frame and after each cut."""
    smoothing_factor: float = 1.0
    """The factor by which `Predictor.stream` multiplied the depth."""
    sky: np.ndarray | None = field(default=None, repr=False)
    """bool (H, W), for a `relative` map whose zero is arbitrary. If None, the sky is where `relative` is near zero."""

    @property
    def content_slices(self) -> tuple[slice, slice]:
        """The (rows, columns) of `content_box`, or of the whole image."""
        left, top, right, bottom = self.content_box or (0, 0, *self.relative.shape[::-1])
        return slice(top, bottom), slice(left, right)

    @cached_property
    def depth(self) -> np.ndarray:
        """z-depth in metres (Eq. 2), float32 (H, W). Not meaningful where `out_of_range`, and NaN on letterbox bars."""
        return metric_depth(torch.from_numpy(self.relative), torch.tensor(self.alpha), torch.tensor(self.beta)).numpy()

    @cached_property
    def out_of_range(self) -> np.ndarray:
        """bool (H, W): sky, letterbox bars, and depth outside `trusted_range`."""
        return self.compute_sky_mask() | ~is_in_range(self.depth, self.trusted_range)

    @property
    def unfamiliar(self) -> bool:
        """Whether the image is out of distribution for the heads."""
        return self.novelty > 1

    def compute_sky_mask(self) -> np.ndarray:
        """Return bool (H, W): the pixels that are infinitely far away."""
        if self.sky is not None:
            return self.sky
        mean_y = torch.from_numpy(self.relative)[self.content_slices].mean()
        return self.relative <= float(compute_sky_threshold(mean_y, torch.tensor(self.alpha), torch.tensor(self.beta)))

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the near and far ends of each pixel's 90% interval in metres, float32 (H, W) each."""
        near, far = compute_bounds(torch.from_numpy(self.depth), torch.tensor(self.spread))
        return near.numpy(), far.numpy()

    def trusted_depth(self, longest: float = math.inf) -> np.ndarray:
        """Return `depth` with NaN where it is out of range, subsampled to at most `longest` pixels a side."""
        step = max(1, math.ceil(max(self.depth.shape) / longest))
        return np.where(self.out_of_range[::step, ::step], np.float32("nan"), self.depth[::step, ::step])

    def measure_distance(self, pixel: Pixel) -> Measurement:
        """Return the straight-line distance from the camera to the surface at `pixel`, with its 90% interval."""
        return estimate_distance(self.get_point(pixel), self.spread)

    def measure_length(self, start: Pixel, end: Pixel) -> Measurement:
        """Return the straight-line length between the surfaces at two pixels, with its 90% interval."""
        return estimate_length(self.get_point(start), self.get_point(end), self.spread)

    def get_point(self, pixel: Pixel) -> np.ndarray:
        """Return the (3,) point at `pixel` in metres. Raise `DepthcalError` if the pixel has no depth."""
        column, row = parse_rows([pixel], "A pixel", ("column", "row")).T
        index = self.index_pixels(column, row)
        if self.out_of_range[index].any():
            raise create_no_depth_error(column[0], row[0])
        return self.camera.unproject_pixels(column, row, self.depth[index].astype(np.float64))[:, 0]

    def index_pixels(self, columns: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (rows, columns) array index of pixel coordinates. Raise `DepthcalError` if any is outside."""
        height, width = self.relative.shape
        is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        if not is_inside.all():
            first = is_inside.argmin()
            raise DepthcalError(
                f"Column {columns[first]:g}, row {rows[first]:g} is outside the image, which is {width} pixels wide "
                f"and {height} high. Give the column first, with the origin at the top left."
            )
        return rows.astype(np.intp), columns.astype(np.intp)

    def scale_depth(self, factor: float) -> "Prediction":
        """Return a copy with the depth, its interval and `trusted_range` multiplied by `factor`."""
        (constant, linear, inverse), (min_depth, max_depth) = self.spread, self.trusted_range
        return replace(
            self,
            alpha=self.alpha / factor,
            beta=self.beta / factor,
            spread=(constant, linear / factor, inverse * factor),
            trusted_range=(min_depth * factor, max_depth * factor),
        )


def compute_sky_threshold(mean_y: torch.Tensor, alpha: torch.Tensor, beta: torch.Tensor) -> torch.Tensor:
    """Return the Y at or below which a pixel is sky, for images with mean Y `mean_y`. The arguments broadcast."""
    return mean_y * (metric_depth(mean_y, alpha, beta) / MIN_SKY_DEPTH).clamp(max=SKY_RATIO)


def is_in_range(depth: Any, trusted_range: tuple[float, float]) -> Any:
    """Return where `depth`, an array or a tensor, is inside `trusted_range`. NaN is outside."""
    return (depth >= trusted_range[0]) & (depth <= trusted_range[1])


def compute_bounds(depth: torch.Tensor, spread: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (near, far) ends of the 90% interval in metres. `spread[..., k]` broadcasts with `depth`."""
    ratio = compute_half_width(depth, spread).exp()
    return depth / ratio, depth * ratio


def parse_rows(values: Any, subject: str, column_names: tuple[str, ...]) -> np.ndarray:
    """Return `values` as float64 (N, len(column_names)). `subject` names one row in the error message."""
    try:
        rows = np.asarray(values.tolist() if isinstance(values, torch.Tensor) else values, dtype=np.float64)
    except (TypeError, ValueError):
        rows = np.zeros(1)
    if rows.shape == (0,):
        return rows.reshape(0, len(column_names))
    if rows.shape[1:] != (len(column_names),):
        raise DepthcalError(f"{subject} must be the {len(column_names)} numbers ({', '.join(column_names)}).")
    return rows


def create_no_depth_error(column: float, row: float) -> DepthcalError:
    """Return the error for a pixel that is out of range."""
    return DepthcalError(
        f"Column {column:g}, row {row:g} is sky or out of range (grey in the preview). Choose another point."
    )
