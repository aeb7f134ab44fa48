"""Lighting, shadows and sky colours for the ray caster."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from . import textures
from .types import Scene

_SHADOW_MAP_SIZE = 256


def shade_points(
    scene: Scene, lows: np.ndarray, highs: np.ndarray, points: np.ndarray, solid_index: np.ndarray
) -> np.ndarray:
    """Return the float32 (3, P) colours of `points` (3, P), which lie on the solids given by `solid_index` (P,)."""
    local, half_extent = points - lows.T.take(solid_index, axis=1), ((highs - lows).T / 2).take(solid_index, axis=1)
    offset = local - half_extent
    inset = half_extent - np.abs(offset)
    face = inset == inset.min(0)
    normal = np.copysign(face, offset, dtype=np.float32)
    ellipsoid_points = np.flatnonzero(np.array([solid.round for solid in scene.solids])[solid_index])
    gradient = offset[:, ellipsoid_points] / half_extent[:, ellipsoid_points] ** 2
    normal[:, ellipsoid_points] = gradient / (np.linalg.norm(gradient, axis=0) + 1e-9)

    sun = np.array(scene.sun, np.float32) / np.float32(np.linalg.norm(scene.sun))
    cast, contact = _compute_shadows(scene, lows, highs, points)
    direct = np.maximum(sun @ normal, 0) * (1 - cast)
    ambient = (1 - 0.5 * contact) * (0.68 + 0.05 * normal[1])
    if scene.ceiling:
        left, right, _, far = scene.ground
        wall_distances = (
            np.minimum(points[0] - left, right - points[0]),
            np.minimum(points[1], scene.ceiling - points[1]),
        )
        for distance, facing in zip(
            (*wall_distances, far - points[2]), face, strict=True
        ):  # ambient occlusion in corners
            ambient *= 1.06 - 0.2 * ~facing / (1 + 3 * np.abs(distance))
    warm, cool = np.array([[[0.42], [0.37], [0.28]], [[1.0], [1.0], [1.03]]], np.float32)
    light = warm * direct + cool * ambient

    u, v = np.where(face[0], local[2], local[0]), np.where(face[1], local[2], local[1])
    unique_textures = list(dict.fromkeys(solid.texture for solid in scene.solids))
    texture_index = np.array([unique_textures.index(solid.texture) for solid in scene.solids], np.uint8)[solid_index]
    gain = np.empty_like(light)
    for index, texture in enumerate(unique_textures):
        selected = np.flatnonzero(texture_index == index)
        for band, values in zip(
            gain, np.broadcast_to(texture(u[selected], v[selected]), (3, len(selected))), strict=True
        ):
            band[selected] = values
        if texture in (textures.sample_emissive, textures.sample_window_view):
            light[:, selected] = 1
    return np.array([solid.colour for solid in scene.solids], np.float32).T.take(solid_index, axis=1) * gain * light


def _compute_shadows(scene: Scene, lows: np.ndarray, highs: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the cast and contact shadow intensities of `points`, (2, P) in [0, 1], from top-down shadow maps."""
    left, right, near, far = scene.ground
    origin, scale = np.array([left, near]), _SHADOW_MAP_SIZE / np.array([right - left, far - near])
    offset_per_metre = -np.array(scene.sun)[[0, 2]] / scene.sun[1] * scale
    shadow_maps = [Image.new("L", (_SHADOW_MAP_SIZE, _SHADOW_MAP_SIZE)) for _ in range(2)]
    cast, contact = map(ImageDraw.Draw, shadow_maps)
    starts, ends = (((corner[:, [0, 2]] - origin) * scale).tolist() for corner in (lows, highs))
    for solid, (x0, z0), (x1, z1) in zip(scene.solids, starts, ends, strict=True):
        bottom, top = solid.low[1], solid.high[1]
        if top < 0.2 or (scene.ceiling and top > scene.ceiling - 0.3):
            continue
        if bottom < 0.8:
            contact.rectangle((x0, z0, x1, z1), 255)
        (dx0, dz0), (dx1, dz1) = (offset_per_metre * bottom).tolist(), (offset_per_metre * top).tolist()
        if solid.round:
            dx, dz = (dx0 + dx1) / 2, (dz0 + dz1) / 2
            cast.ellipse((x0 + dx, z0 + dz, x1 + dx, z1 + dz), 255)
            continue
        cast.rectangle((x0 + dx1, z0 + dz1, x1 + dx1, z1 + dz1), 255)
        for xa, za, xb, zb in ((x0, z0, x1, z1), (x0, z1, x1, z0)):  # the two diagonals sweep the whole shadow
            cast.polygon((xa + dx0, za + dz0, xb + dx0, zb + dz0, xb + dx1, zb + dz1, xa + dx1, za + dz1), 255)
    blurred = [
        np.asarray(shadow_map.filter(ImageFilter.GaussianBlur(3 if scene.ceiling else 0.8)))
        for shadow_map in shadow_maps
    ]
    ground_points = np.flatnonzero(points[1] < 0.2)
    map_coordinates = (
        ((points[::2, ground_points] - origin[:, None]) * scale[:, None])
        .clip(0, _SHADOW_MAP_SIZE - 1.001)
        .astype(np.float32)
    )
    (column, row), (dx, dz) = map_coordinates.astype(int), map_coordinates - np.floor(map_coordinates)
    shadows = np.zeros((2, points.shape[1]), np.float32)
    for shadow, shadow_map in zip(shadows, blurred, strict=True):
        a, b, c, d = (
            shadow_map.take(row * _SHADOW_MAP_SIZE + column + step)
            for step in (0, 1, _SHADOW_MAP_SIZE, _SHADOW_MAP_SIZE + 1)
        )
        shadow[ground_points] = ((a * (1 - dx) + b * dx) * (1 - dz) + (c * (1 - dx) + d * dx) * dz) / 255
    return shadows


def shade_sky(rays: np.ndarray, cloud_offset: float) -> np.ndarray:
    """Return the (3, P) sky colours in the directions `rays` (3, P)."""
    elevation = np.maximum(rays[1], 0) / np.linalg.norm(rays, axis=0)
    blue = np.array([[0.80], [0.87], [0.95]]) - np.array([[0.50], [0.33], [0.08]]) * np.sqrt(2 * elevation)
    clouds = textures.sample_noise(rays[0] / (elevation + 0.4) * 55 + cloud_offset + 2000, 80 / (elevation + 0.4))
    return blue + (0.98 - blue) * np.clip(0.5 * clouds - 0.05, 0, 0.9)
