"""Scene descriptions. Coordinates are in metres: x is right, y is up and z is forward."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from . import textures

Vector = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class Solid:
    """An axis-aligned box between the corners `low` and `high`, with an RGB `colour`."""

    low: Vector
    high: Vector
    colour: Vector
    texture: textures.Texture = textures.sample_plain
    round: bool = False
    """If true, the solid is the ellipsoid inscribed in the box."""
    name: str = ""
    """The noun used in captions. Exactly one solid of each object has a name."""


@dataclass(frozen=True)
class Scene:
    """Solids, lighting and a camera at position `eye`."""

    solids: list[Solid]
    eye: Vector
    yaw: float
    """Radians to the right."""
    pitch: float
    """Radians downwards."""
    sun: Vector
    """The direction towards the light."""
    ground: tuple[float, float, float, float]
    """The x and z ranges on which shadows fall: left, right, near, far."""
    ceiling: float | None
    """The ceiling height in metres, or None for an outdoor scene."""
    describe: Callable[[Counter[str]], tuple[str, ...]]
    """Maps the number of visible objects of each name to captions."""


@dataclass(frozen=True)
class Rendering:
    """An image with its ground-truth depth and captions."""

    pixels: np.ndarray
    """uint8 (H, W, 3)."""
    depth: np.ndarray
    """float32 (H, W): metres along the optical axis, 0 for sky."""
    captions: tuple[str, ...]
