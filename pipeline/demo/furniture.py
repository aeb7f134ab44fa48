"""Furniture models at their true sizes in metres."""

import numpy as np

from . import textures
from .types import Solid, Vector

Rng = np.random.Generator
Furniture = tuple[float, list[Solid]]
"""The width of an item and its solids, with x along the wall and z perpendicular to it."""

WHITE, DARK = (0.96, 0.95, 0.93), (0.12, 0.12, 0.13)
WOOD_COLOURS = ((0.72, 0.53, 0.34), (0.50, 0.34, 0.22), (0.82, 0.68, 0.49), (0.62, 0.42, 0.27))
CLOTH_COLOURS = ((0.24, 0.40, 0.56), (0.70, 0.32, 0.25), (0.33, 0.50, 0.42), (0.84, 0.64, 0.28), (0.52, 0.53, 0.58))


def sample_colour(rng: Rng, colours: tuple[Vector, ...]) -> Vector:
    """Return one of `colours`, with a small random perturbation of each channel."""
    return tuple(np.array(colours[rng.integers(len(colours))]) * rng.uniform(0.95, 1.05, 3) ** 0.5)


def build_window(rng: Rng, width: float) -> list[Solid]:
    cloth, middle = sample_colour(rng, (*CLOTH_COLOURS, WHITE)), width / 2
    return [
        Solid((0.15, 1.0, 0), (width - 0.15, 2.2, 0.03), WHITE),
        Solid((0.21, 1.06, 0), (width - 0.21, 2.14, 0.035), (1, 1, 1), textures.sample_window_view, name="window"),
        Solid((middle - 0.02, 1.0, 0), (middle + 0.02, 2.2, 0.05), WHITE),
        *(Solid((x, 0.9, 0), (x + 0.24, 2.3, 0.09), cloth, textures.sample_curtain) for x in (-0.04, width - 0.2)),
    ]


def build_painting(width: float) -> list[Solid]:
    left, right = width / 2 - 0.45, width / 2 + 0.45
    return [
        Solid((left, 1.35, 0), (right, 2.0, 0.03), DARK),
        Solid(
            (left + 0.03, 1.38, 0),
            (right - 0.03, 1.97, 0.035),
            (1.1, 1.1, 1.1),
            textures.sample_painting,
            name="painting",
        ),
    ]


def build_table(width: float, depth: float, height: float, wood: Vector, name: str) -> list[Solid]:
    corners = [(x, z) for x in (0.03, width - 0.08) for z in (0.03, depth - 0.08)]
    legs = [Solid((x, 0, z), (x + 0.05, height - 0.01, z + 0.05), wood, textures.sample_wood) for x, z in corners]
    return [Solid((0, height - 0.05, 0), (width, height, depth), wood, textures.sample_wood, name=name), *legs]


def build_sofa(rng: Rng) -> Furniture:
    seats, cloth, accent = (
        int(rng.integers(2, 4)),
        sample_colour(rng, CLOTH_COLOURS),
        sample_colour(rng, (*CLOTH_COLOURS, WHITE)),
    )
    width = 0.4 + 0.6 * seats
    parts = [Solid((0.02, 0.06, 0.05), (width - 0.02, 0.3, 0.88), cloth, textures.sample_cloth, name="sofa")]
    parts += [Solid((x, 0.06, 0.05), (x + 0.19, 0.62, 0.9), cloth, textures.sample_cloth) for x in (0, width - 0.19)]
    for x in 0.2 + 0.6 * np.arange(seats):
        parts.append(
            Solid((x + 0.01, 0.31, 0.1), (x + 0.59, 0.45, 0.92), np.multiply(cloth, 1.12), textures.sample_cloth)
        )
        parts.append(Solid((x + 0.01, 0.3, 0.05), (x + 0.59, 0.86, 0.3), cloth, textures.sample_cloth))
    parts += [
        Solid((x, 0.42, 0.28), (x + 0.44, 0.78, 0.48), accent, textures.sample_cloth, True) for x in (0.2, width - 0.64)
    ]
    return width, parts


def build_bed(rng: Rng) -> Furniture:
    return 1.5, [
        Solid((0, 0, 0.02), (1.5, 0.95, 0.1), sample_colour(rng, WOOD_COLOURS), textures.sample_wood),
        Solid((0.03, 0.15, 0.1), (1.47, 0.52, 1.95), WHITE, textures.sample_cloth),
        Solid((0, 0.22, 0.7), (1.5, 0.56, 2.0), sample_colour(rng, CLOTH_COLOURS), textures.sample_cloth, name="bed"),
        *(Solid((x, 0.48, 0.12), (x + 0.62, 0.7, 0.58), WHITE, textures.sample_cloth, True) for x in (0.1, 0.78)),
    ]


def build_desk(rng: Rng) -> Furniture:
    return 1.4, [
        *build_table(1.4, 0.7, 0.75, sample_colour(rng, WOOD_COLOURS), "desk"),
        Solid((0.42, 0.84, 0.2), (0.98, 1.17, 0.23), DARK),
        Solid((0.44, 0.86, 0.2), (0.96, 1.15, 0.235), (0.35, 0.52, 0.72), textures.sample_emissive),
        Solid((0.66, 0.75, 0.16), (0.74, 0.9, 0.2), DARK),
    ]


def build_sideboard(rng: Rng) -> Furniture:
    wood = sample_colour(rng, (*WOOD_COLOURS, WHITE))
    parts = [Solid((0, 0.04, 0.02), (1.3, 0.8, 0.44), np.multiply(wood, 0.85), textures.sample_wood, name="sideboard")]
    for x, y in ((x, y) for x in (0.02, 0.66) for y in (0.07, 0.31, 0.55)):
        parts.append(Solid((x, y, 0.4), (x + 0.62, y + 0.22, 0.455), wood, textures.sample_wood))
        parts.append(Solid((x + 0.24, y + 0.11, 0.4), (x + 0.38, y + 0.13, 0.475), DARK))
    return 1.3, [*parts, Solid((0.15, 0.78, 0.14), (0.33, 1.08, 0.32), sample_colour(rng, CLOTH_COLOURS), round=True)]


def build_bookcase(rng: Rng) -> Furniture:
    wood = sample_colour(rng, (*WOOD_COLOURS, WHITE))
    parts = [Solid((0.02, 0.06, 0), (0.98, 1.85, 0.26), (1.1, 1.1, 1.1), textures.sample_books, name="bookcase")]
    parts += [Solid((x, 0, 0), (x + 0.04, 1.87, 0.33), wood, textures.sample_wood) for x in (0, 0.96)]
    return 1.0, parts + [Solid((0.01, y, 0), (0.99, y + 0.04, 0.32), wood) for y in 0.03 + 0.36 * np.arange(6)]


def build_door(rng: Rng) -> Furniture:
    return 1.0, [
        Solid((0, 0, 0), (1.0, 2.1, 0.03), WHITE),
        Solid((0.08, 0, 0), (0.92, 2.02, 0.04), sample_colour(rng, WOOD_COLOURS), textures.sample_wood, name="door"),
        Solid((0.74, 1.0, 0), (0.87, 1.03, 0.09), DARK),
    ]


def build_plant(rng: Rng) -> Furniture:
    parts = [Solid((0.16, 0, 0.16), (0.44, 0.36, 0.44), sample_colour(rng, ((0.75, 0.42, 0.3), WHITE)), name="plant")]
    parts.append(Solid((0.285, 0.3, 0.285), (0.315, 1.0, 0.315), WOOD_COLOURS[1]))
    for x, y, z in rng.uniform((0, 0.55, 0.02), (0.3, 1.15, 0.3), (7, 3)):
        parts.append(Solid((x, y, z), (x + 0.3, y + 0.26, z + 0.3), (0.27, 0.5, 0.24), textures.sample_leaves, True))
    return 0.6, parts


def build_lamp(rng: Rng) -> Furniture:
    return 0.4, [
        Solid((0.06, 0, 0.11), (0.34, 0.04, 0.39), DARK, round=True),
        Solid((0.185, 0, 0.235), (0.215, 1.4, 0.265), DARK),
        Solid((0.02, 1.35, 0.07), (0.38, 1.68, 0.43), (1, 0.95, 0.8), textures.sample_emissive, True, "lamp"),
    ]
