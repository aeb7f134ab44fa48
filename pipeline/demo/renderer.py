"""A ray caster for axis-aligned boxes and ellipsoids."""

from collections import Counter
from itertools import product

import numpy as np
from PIL import Image, ImageFilter

from .shading import shade_points, shade_sky
from .types import Rendering, Scene, Solid

_NEAR_PLANE = 0.05
_CORNERS = np.array(list(product((False, True), repeat=3)))
_EDGES = np.array([(a, a | bit) for a in range(8) for bit in (1, 2, 4) if not a & bit]).T


def render_view(scene: Scene, size: tuple[int, int], focal: float) -> Rendering:
    """Render `scene` at `size` (height, width) with a centred pinhole camera whose focal length is `focal` pixels."""
    height, width = size
    sin_yaw, sin_pitch = np.sin([scene.yaw, scene.pitch])
    cos_yaw, cos_pitch = np.cos([scene.yaw, scene.pitch])
    axes = np.array(
        [
            (cos_yaw, 0, -sin_yaw),
            (-sin_yaw * sin_pitch, -cos_pitch, -cos_yaw * sin_pitch),
            (sin_yaw * cos_pitch, -sin_pitch, cos_yaw * cos_pitch),
        ],
        np.float32,
    )  # rows: the camera's right, down and forward directions
    ray_x, ray_y = ((np.arange(n, dtype=np.float32) - (n - 1) / 2) / np.float32(focal) for n in (width, height))
    rays = np.stack([right * ray_x + down * ray_y[:, None] + forward for right, down, forward in axes.T])
    rays[rays == 0] = 1e-9
    low, high = (np.array([getattr(s, end) for s in scene.solids], np.float32) for end in ("low", "high"))
    eye = np.array(scene.eye, np.float32)
    depth, solid_index = _trace_rays(
        scene.solids, low - eye, high - eye, rays, _compute_screen_bounds(low - eye, high - eye, axes, focal, size)
    )

    rays, sky_pixels = rays.reshape(3, -1), np.flatnonzero(solid_index < 0)
    depth.ravel()[sky_pixels] = 0
    colour = shade_points(scene, low, high, eye[:, None] + rays * depth.ravel(), np.maximum(solid_index.ravel(), 0))
    if scene.ceiling is None:
        colour += (np.array([[0.80], [0.86], [0.93]], np.float32) - colour) * (1 - np.exp(depth.ravel() / -330))
        colour[:, sky_pixels] = shade_sky(rays[:, sky_pixels], scene.sun[0] * 500)
    bands = [Image.fromarray(band) for band in (colour.clip(0, 1) * 255).astype(np.uint8).reshape(3, height, width)]
    pixels = Image.merge("RGB", bands).filter(ImageFilter.Kernel((3, 3), (1, 3, 1, 3, 20, 3, 1, 3, 1)))
    pixel_fractions = np.bincount(solid_index.ravel() + 1, minlength=len(low) + 1)[1:] / solid_index.size
    visible_counts = Counter(
        s.name for s, fraction in zip(scene.solids, pixel_fractions, strict=True) if s.name and fraction > 4e-4
    )
    return Rendering(np.array(pixels), depth, scene.describe(visible_counts))


def _compute_screen_bounds(
    low: np.ndarray, high: np.ndarray, axes: np.ndarray, focal: float, size: tuple[int, int]
) -> np.ndarray:
    """Return the pixel bounding box (top, bottom, left, right) of each solid, as int (N, 4)."""
    corners = np.where(_CORNERS, high[:, None], low[:, None]) @ axes.T
    start, end = corners[:, _EDGES[0]], corners[:, _EDGES[1]]
    with np.errstate(divide="ignore", invalid="ignore"):
        crossing = (_NEAR_PLANE - start[..., 2:]) / (end - start)[..., 2:]  # edge parameter at the near plane
        points = np.concatenate([corners, start + crossing * (end - start)], axis=1)
        is_in_front = np.concatenate([corners[..., 2:] >= _NEAR_PLANE, (crossing > 0) & (crossing < 1)], axis=1)
        pixel_coordinates = points[..., 1::-1] / points[..., 2:] * focal + np.array(size) / 2
    first = pixel_coordinates.min(axis=1, where=is_in_front, initial=np.inf) - 1
    last = pixel_coordinates.max(axis=1, where=is_in_front, initial=-np.inf) + 2
    return np.stack([first.clip(0, size), last.clip(0, size)], axis=2).reshape(-1, 4).astype(int)


def _trace_rays(
    solids: list[Solid], lows: np.ndarray, highs: np.ndarray, rays: np.ndarray, screen_bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the depth and the index of the nearest solid (-1 for none) of each pixel.

    `rays` (3, H, W) start at the origin and have unit length along the optical axis.
    """
    depth, solid_index, inverse_rays = (
        np.full(rays.shape[1:], np.inf, np.float32),
        np.full(rays.shape[1:], -1),
        1 / rays,
    )
    for index in np.flatnonzero(
        (screen_bounds[:, 0] < screen_bounds[:, 1]) & (screen_bounds[:, 2] < screen_bounds[:, 3])
    ):
        top, bottom, left, right = screen_bounds[index]
        region, low, high = np.s_[..., top:bottom, left:right], lows[index, :, None, None], highs[index, :, None, None]
        if solids[index].round:
            ray, centre = rays[region] * (2 / (high - low)), (high + low) / (high - low)
            a, b = (ray * ray).sum(0), (ray * centre).sum(0)
            discriminant = b * b - a * ((centre * centre).sum() - 1)
            entry_depth, is_hit = (b - np.sqrt(np.abs(discriminant))) / a, discriminant > 0
        else:
            low_depth, high_depth = inverse_rays[region] * low, inverse_rays[region] * high
            entry_depth = np.minimum(low_depth, high_depth).max(0)
            is_hit = entry_depth <= np.maximum(low_depth, high_depth).min(0)
        is_hit &= (entry_depth > _NEAR_PLANE) & (entry_depth < depth[region])
        np.copyto(depth[region], entry_depth, where=is_hit)
        np.copyto(solid_index[region], index, where=is_hit)
    return depth, solid_index
