"""Streets from a one-lane alley to a five-lane avenue, with the camera at a driver's height."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from . import textures
from .types import Scene, Solid, Vector

_LANE_WIDTH = 3.2
_BUILDING_COLOURS = ((0.93, 0.84, 0.68), (0.78, 0.47, 0.37), (0.88, 0.87, 0.84), (0.72, 0.77, 0.80), (0.92, 0.73, 0.50))
_CAR_COLOURS = ((0.78, 0.14, 0.12), (0.94, 0.94, 0.95), (0.15, 0.30, 0.62), (0.62, 0.65, 0.68), (0.92, 0.72, 0.18))
_DARK, _GLASS, _MARKING = (0.09, 0.09, 0.1), (0.17, 0.23, 0.3), (0.9, 0.9, 0.86)
_SIZE_PHRASES = (
    ("a narrow alley", "close on both sides"),
    ("a small two-lane street", "near the road"),
    ("a medium-sized city street", "beyond the pavements"),
    ("a wide avenue", "well apart"),
    ("a very wide boulevard", "far apart"),
)
"""Caption phrases, indexed by lane count minus one."""


def build_street(rng: np.random.Generator) -> Scene:
    """Sample a street and a camera pose."""
    lane_count = int(rng.integers(1, 6))
    kerb, end = lane_count * _LANE_WIDTH / 2 + 0.5, lane_count * rng.uniform(20, 28) + 12
    front = kerb + 0.5 + 0.9 * lane_count
    lane_centres = (np.arange(lane_count) - (lane_count - 1) / 2) * _LANE_WIDTH
    solids = [Solid((-90, -1, -5), (90, 0, end + 5), (0.38, 0.38, 0.4), textures.sample_asphalt)]
    for x in lane_centres[1:] - _LANE_WIDTH / 2:
        solids += [
            Solid((x - 0.07, -1, z), (x + 0.07, 0.003, z + 2.5), _MARKING) for z in np.arange(rng.uniform(0, 6), 60, 6)
        ]
    for side in (-1, 1):
        left, right = sorted((side * kerb, side * 90))
        solids.append(Solid((left, -1, -5), (right, 0.12, end + 5), (0.7, 0.68, 0.64), textures.sample_tiles))
        z = -4.0
        while z < end:
            building_length, (left, right) = (
                2.2 * rng.integers(3, 8),
                sorted(side * (front + rng.uniform(0, 0.9) + np.array([0, 11]))),
            )
            solids += _build_building(rng, lane_count, (left, z), (right, z + building_length))
            z += building_length
        for z in np.arange(rng.uniform(6, 14), min(end, 80), 11):
            solids += (
                _build_tree(rng, side * (kerb + 0.9), z)
                if lane_count > 1 and rng.random() < 0.6
                else _build_street_lamp(side, kerb, z)
            )
    for x in np.arange(-front - 4, front + 4, 8.8):
        solids += _build_building(rng, lane_count, (x, end), (x + 8.8, end + 10))
    for x in lane_centres:
        z = rng.uniform(7, 28)
        while z < min(end - 6, 70):
            solids += _build_car(rng, x + rng.uniform(-0.3, 0.3), z)
            z += rng.uniform(9, 40)
    size, spacing = _SIZE_PHRASES[lane_count - 1]

    def compose_captions(visible_counts: Counter[str]) -> tuple[str, ...]:
        cars = ("no cars nearby", "a car ahead", "cars ahead")[min(visible_counts["car"], 2)]
        return (
            f"{size.capitalize()} with {cars}, lined with {'trees and ' if visible_counts['tree'] else ''}buildings.",
            f"An outdoor road scene whose buildings stand {spacing}.",
            f"A driver's view down {size} that {'ends soon' if end < 70 else 'runs far into the distance'}.",
        )

    eye = (rng.choice(lane_centres) + rng.uniform(-0.4, 0.4), rng.uniform(1.5, 1.75), 0)
    sun = (rng.uniform(-0.8, 0.8), 1, -rng.uniform(0.4, 1))
    ground = (-front - 1, front + 1, 0, min(end, 70))
    return Scene(solids, eye, rng.uniform(-0.15, 0.15), rng.uniform(-0.05, 0.04), sun, ground, None, compose_captions)


def _build_building(
    rng: np.random.Generator, lane_count: int, near: tuple[float, float], far: tuple[float, float]
) -> list[Solid]:
    height, colour = 3.0 * rng.integers(2, 4 + lane_count // 2), rng.choice(_BUILDING_COLOURS) * rng.uniform(0.92, 1.05)
    return [
        Solid((near[0], 0, near[1]), (far[0], height, far[1]), colour, textures.sample_facade),
        Solid((near[0] - 0.3, height, near[1] - 0.2), (far[0] + 0.3, height + 0.35, far[1] + 0.2), colour * 0.7),
    ]


def _build_tree(rng: np.random.Generator, x: float, z: float) -> Iterator[Solid]:
    green = (rng.uniform(0.26, 0.44), rng.uniform(0.47, 0.56), 0.22)
    yield Solid((x - 0.13, 0, z - 0.13), (x + 0.13, 3.6, z + 0.13), (0.36, 0.27, 0.2), textures.sample_wood)
    yield Solid((x - 1.3, 3, z - 1.3), (x + 1.3, 5.7, z + 1.3), green, textures.sample_leaves, True, "tree")
    for low in rng.uniform((x - 1.8, 2.7, z - 1.8), (x + 0.3, 4.6, z + 0.3), (5, 3)):
        yield Solid(low, low + np.array([1.5, 1.3, 1.5]), green, textures.sample_leaves, True)


def _build_street_lamp(side: int, kerb: float, z: float) -> Iterator[Solid]:
    x, steel = side * (kerb + 0.4), (0.25, 0.27, 0.29)
    yield Solid((x - 0.05, 0, z - 0.05), (x + 0.05, 4.2, z + 0.05), steel)
    yield Solid((x - 0.2, 4.15, z - 0.2), (x + 0.2, 4.55, z + 0.2), (1.1, 1.1, 1.0), round=True)


def _build_car(rng: np.random.Generator, x: float, z: float) -> Iterator[Solid]:
    colour, roof = rng.choice(_CAR_COLOURS), rng.uniform(1.38, 1.65)

    def compute_corners(
        half_width: float, bottom: float, top: float, back: float, front: float
    ) -> tuple[Vector, Vector]:
        return (x - half_width, bottom, z + back), (x + half_width, top, z + front)

    yield Solid(*compute_corners(0.88, 0.3, 0.95, 0, 4.2), colour, name="car")
    yield Solid(*compute_corners(0.76, 0.95, roof, 0.45, 2.9), colour)
    yield Solid(*compute_corners(0.66, 1.0, roof - 0.08, 0.44, 2.91), _GLASS)
    yield Solid(*compute_corners(0.77, 1.0, roof - 0.08, 0.6, 1.6), _GLASS)
    yield Solid(*compute_corners(0.77, 1.0, roof - 0.08, 1.7, 2.78), _GLASS)
    yield Solid(*compute_corners(0.9, 0.27, 0.45, -0.07, 0.3), (0.2, 0.2, 0.21))
    yield Solid(*compute_corners(0.26, 0.55, 0.67, -0.01, 0.1), _MARKING)
    for side in (-0.7, 0.7):
        yield Solid(
            (x + side - 0.19, 0.7, z - 0.02),
            (x + side + 0.19, 0.84, z + 0.1),
            (0.72, 0.08, 0.06),
            textures.sample_emissive,
        )
        for axle in (0.75, 3.3):
            centre = x + side * 1.18
            yield Solid(
                (centre - 0.16, -0.02, z + axle - 0.35), (centre + 0.16, 0.68, z + axle + 0.35), _DARK, round=True
            )
