"""Procedural textures.

Each function maps surface coordinates `u` and `v`, (N,) in metres from the corner of a solid, to colour multipliers of
shape (N,) or (3, N).
"""

from collections.abc import Callable

import numpy as np

Texture = Callable[[np.ndarray, np.ndarray], np.ndarray]

_WHITE_NOISE = np.random.default_rng(0).random(64 * 64, dtype=np.float32)
_FILTERED_NOISE = np.fft.irfft2(
    np.fft.rfft2(np.random.default_rng(1).normal(size=(256, 256)))
    / (np.hypot(np.fft.fftfreq(256)[:, None], np.fft.rfftfreq(256)) + 0.02) ** 1.6
)
_SMOOTH_NOISE = ((_FILTERED_NOISE - _FILTERED_NOISE.mean()) / _FILTERED_NOISE.std()).astype(np.float32).ravel()
_PALETTE = np.array(
    [
        (0.70, 0.22, 0.17),
        (0.16, 0.32, 0.50),
        (0.88, 0.70, 0.30),
        (0.22, 0.45, 0.36),
        (0.90, 0.86, 0.78),
        (0.3, 0.2, 0.2),
    ],
    np.float32,
).T


def sample_noise(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Sample tiled low-frequency noise with unit standard deviation, at integer coordinates."""
    return _SMOOTH_NOISE.take((u.astype(np.int32) & 255) << 8 | v.astype(np.int32) & 255)


def _sample_cell_noise(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Sample uniform noise in [0, 1) that is constant within each unit square."""
    return _WHITE_NOISE.take((u.astype(np.int32) & 63) << 6 | v.astype(np.int32) & 63)


def _get_fractional_part(u: np.ndarray) -> np.ndarray:
    return u - np.floor(u)


def _sample_palette(palette_position: np.ndarray) -> np.ndarray:
    return _PALETTE.take((palette_position * _PALETTE.shape[1]).astype(np.int32), axis=1, mode="wrap")


def sample_plain(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return 1 + 0.008 * sample_noise(u * 40, v * 40)


def sample_emissive(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Sample a light source. The renderer applies no lighting to this texture."""
    return np.ones_like(u)


def sample_window_view(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Sample the sky and treetops behind a window. The renderer applies no lighting to this texture."""
    sky = np.stack([1.0 - 0.25 * v, 1.0 - 0.13 * v, np.ones_like(v)])
    is_tree = v < 0.3 + 0.07 * sample_noise(u * 40, v * 40)
    return np.where(is_tree, np.array([[0.62], [0.76], [0.56]], np.float32), sky)


def sample_cloth(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return 1 + 0.03 * sample_noise(u * 160, v * 160)


def sample_curtain(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return 0.9 + 0.12 * np.sin(u * 50)


def sample_wood(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return 1 + 0.05 * sample_noise(u * 25, v * 250)


def sample_planks(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    horizontal = u / 0.16
    longitudinal = v / 1.3 + 5 * _sample_cell_noise(horizontal, horizontal)
    return (
        0.88
        + 0.2 * _sample_cell_noise(horizontal, longitudinal)
        + 0.035 * sample_noise(u * 200, v * 14)
        - 0.12 * (_get_fractional_part(horizontal) < 0.07)
    )


def sample_tiles(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    is_joint = np.minimum(_get_fractional_part(u / 0.6), _get_fractional_part(v / 0.6)) < 0.04
    return 0.95 + 0.09 * _sample_cell_noise(u / 0.6, v / 0.6) + 0.015 * sample_noise(u * 60, v * 60) - 0.15 * is_joint


def sample_rug(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    diamonds = np.abs(_get_fractional_part(u / 0.5) - 0.5) + np.abs(_get_fractional_part(v / 0.5) - 0.5)
    return sample_cloth(u, v) * (1 + 0.35 * np.clip(1.5 - 16 * np.abs(diamonds - 0.4), 0, 1))


def sample_books(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    palette_position = _sample_cell_noise(u / 0.05, v / 0.36)
    return np.where(
        _get_fractional_part(v / 0.36) < 0.62 + 0.28 * _get_fractional_part(palette_position * 17),
        _sample_palette(palette_position),
        np.float32(0.13),
    )


def sample_painting(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return 0.15 + 0.85 * _sample_palette((v * 0.9 + 0.1 * np.sin(u * 7 + v * 5) + 0.15 * u) % 1)


def sample_leaves(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return 1 + 0.2 * sample_noise(u * 60, v * 60)


def sample_asphalt(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return 1 + 0.03 * sample_noise(u * 30, v * 5) + 0.02 * sample_noise(u * 200, v * 200)


def sample_facade(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Sample a wall with 3 m storeys and a framed window every 2.2 m."""
    horizontal, vertical = np.abs(_get_fractional_part(u / 2.2) - 0.5) * 2.2, _get_fractional_part(v / 3) * 3
    window_distance = np.maximum(horizontal - 0.5, np.abs(vertical - 1.65) - 0.75)
    wall = 1 + 0.025 * sample_noise(u * 12, v * 30) + 0.22 * (window_distance < 0.11) - 0.13 * (vertical > 2.85)
    glass = np.array([[0.28], [0.42], [0.62]], np.float32) * (
        0.5 + 0.5 * _sample_cell_noise(u / 2.2, v / 3) + 0.15 * vertical
    )
    return np.where((window_distance < 0) & (horizontal > 0.03), glass, wall)
