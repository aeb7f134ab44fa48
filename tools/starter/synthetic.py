"""Rendered frames with exact occlusion boundaries and sky, for training the decoder."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from depthcal.demo.renderer import Scene, Solid, render_view
from depthcal.demo.rooms import build_room
from depthcal.demo.streets import build_street

FRAME_SIZE = 384, 512
Texture = Callable[[np.ndarray, np.ndarray], np.ndarray]


def render_frame(seed: int, photos: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Render a room, a street, a table top or an open field.

    Args:
        seed: Selects the kind of scene and its content.
        photos: uint8 RGB images from which surface textures are cropped.

    Returns:
        uint8 RGB (H, W, 3), and float32 depth (H, W) in metres, infinite for sky.
    """
    rng = np.random.default_rng([seed, 2])
    if seed % 5 < 2:
        scene = _vary_scene(rng, (build_room, build_street)[seed % 5](rng), photos)
    else:
        scene = _scatter_objects(rng, photos, is_outdoor=seed % 5 == 2)
    rendering = render_view(scene, FRAME_SIZE, FRAME_SIZE[1] * rng.uniform(0.5, 1.2))
    is_sky = rendering.depth == 0
    pixels = np.where(is_sky[..., None], _render_sky(rng), rendering.pixels) if rng.random() < 0.8 else rendering.pixels
    return pixels, np.where(is_sky, np.float32("inf"), rendering.depth)


def _crop_texture(rng: np.random.Generator, photos: Sequence[np.ndarray], extent: float) -> Texture:
    """Return a mirrored tiling of a random crop of a photo, whose period is near `extent` metres."""
    photo = photos[rng.integers(len(photos))]
    side = int(np.exp(rng.uniform(np.log(8), np.log(128))))
    row, column = rng.integers(np.array(photo.shape[:2]) - side)
    tile = np.pad(photo[row : row + side, column : column + side], ((0, side), (0, side), (0, 0)), "symmetric")
    gains = np.moveaxis(tile, 2, 0) / np.float32(0.5 * tile.mean() + 70)
    texels_per_metre = side / extent * np.exp(rng.uniform(-0.7, 1.2))

    def sample_texture(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        rows, columns = ((coordinate * texels_per_metre).astype(np.int64) % (2 * side) for coordinate in (v, u))
        return gains[:, rows, columns]

    return sample_texture


def _vary_scene(rng: np.random.Generator, scene: Scene, photos: Sequence[np.ndarray]) -> Scene:
    """Move the camera, and give some solids photographic textures."""
    palette = [_crop_texture(rng, photos, 1.0 if scene.ceiling else 4.0) for _ in range(8)]
    fraction = rng.uniform(0, 0.7)
    solids = [replace(s, texture=palette[rng.integers(8)]) if rng.random() < fraction else s for s in scene.solids]
    height = rng.uniform(0.4, scene.ceiling - 0.3) if scene.ceiling else np.exp(rng.uniform(-0.5, 1.6))
    yaw, pitch = scene.yaw + rng.normal(0, 0.25), scene.pitch + rng.normal(0, 0.15)
    return replace(scene, solids=solids, eye=(scene.eye[0], height, scene.eye[2]), yaw=yaw, pitch=pitch)


def _scatter_objects(rng: np.random.Generator, photos: Sequence[np.ndarray], is_outdoor: bool) -> Scene:
    """Return boxes, ellipsoids, poles and legged objects on a plane, seen from a height of 2 m."""
    pitch = rng.normal(0.03, 0.13) if is_outdoor else rng.uniform(0.3, 1.5)
    far = rng.uniform(40, 140) if is_outdoor else 2 / np.tan(pitch) + rng.uniform(1.5, 5)

    def create_solid(low: Sequence[float], high: Sequence[float], extent: float) -> Solid:
        colour = np.clip(rng.uniform(0.25, 0.9) + rng.normal(0, 0.13, 3), 0.05, 1)
        return Solid(low, high, colour, _crop_texture(rng, photos, extent))

    solids = [create_solid((-300, -1, -30), (300, 0, 300), 2.0)]
    if not is_outdoor:
        solids.append(create_solid((-80, 0, far), (80, 80, far + 1), 3.0))
    for _ in range(rng.integers(4, 28)):
        z = far ** rng.uniform(0.3, 1) if is_outdoor else rng.uniform(max(far - 5, -0.5) * 0.4, far)
        distance = np.hypot(z, 2)
        x, size = distance * rng.uniform(-0.9, 0.9), distance * np.exp(rng.uniform(-2.6, -0.9))
        width, height, length = size * np.exp(rng.normal(0, 0.45, 3))
        elevation = size * rng.uniform(0.3, 1) if rng.random() < 0.35 else 0.0
        body = create_solid((x, elevation, z), (x + width, elevation + height, z + length), size)
        solids.append(replace(body, round=bool(rng.random() < 0.4)))
        thickness = size * rng.uniform(0.03, 0.12)
        corners = [(0.5, 0.5)] if solids[-1].round else [(0, 0), (0, 0.9), (0.9, 0), (0.9, 0.9)]
        for across, along in corners if elevation else ():
            low = np.array([x + across * width, 0, z + along * length])
            solids.append(replace(body, low=low, high=low + np.array([thickness, elevation + height / 4, thickness])))
    sun = rng.normal(0, 0.6), 1.0, rng.normal(-0.3, 0.4)
    return Scene(solids, (0, 2, 0), rng.normal(0, 0.3), pitch, sun, (-far, far, -1, far), None, lambda counts: ())


def _render_sky(rng: np.random.Generator) -> np.ndarray:
    """Return a uint8 (H, W, 3) sky: clear, overcast, overexposed or at sunset, with multi-octave clouds."""
    height, width = FRAME_SIZE
    saturation = rng.choice([0.0, rng.uniform(0, 1), rng.uniform(0.5, 1.3)])
    zenith = np.array([225, 230, 238]) - saturation * np.array([150, 95, 25])
    horizon = np.array([250, 185, 130]) if rng.random() < 0.12 else (zenith + 2 * 240) / 3
    blend = np.minimum(np.arange(height) / (0.5 * height), 1)[:, None, None]
    octaves = (Image.fromarray(rng.standard_normal((2 * n, n), np.float32)) for n in (3, 6, 12, 24, 48))
    noise = sum(
        0.55**k * np.asarray(x.resize((width, height), Image.Resampling.BICUBIC)) for k, x in enumerate(octaves)
    )
    cloud = np.clip(noise * rng.uniform(0, 1) + rng.uniform(-0.8, 0.4), 0, 1)[..., None]
    colour = (zenith + (horizon - zenith) * blend) * (1 - cloud) + rng.uniform(150, 255) * cloud
    return np.clip(colour * rng.uniform(0.7, 1.25), 0, 255).astype(np.uint8)
