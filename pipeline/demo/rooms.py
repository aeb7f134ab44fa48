"""Furnished rooms from 3 to 12 metres long. Furniture has its true size, which is a cue for scale."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from . import furniture, textures
from .furniture import CLOTH_COLOURS, WHITE, WOOD_COLOURS, Furniture, Rng, sample_colour
from .types import Scene, Solid, Vector

_SIDE_WALL_BUILDERS = (
    furniture.build_sofa,
    furniture.build_desk,
    furniture.build_sideboard,
    furniture.build_bookcase,
    furniture.build_door,
    furniture.build_plant,
    furniture.build_lamp,
)
_WALL_COLOURS = ((0.95, 0.92, 0.85), (0.78, 0.86, 0.84), (0.80, 0.86, 0.94), (0.96, 0.85, 0.75), (0.92, 0.92, 0.91))
_SIZE_PHRASES = (
    (4.0, "a tiny room", "cramped", "very close"),
    (5.5, "a small room", "cosy", "a few steps away"),
    (7.5, "a medium-sized room", "comfortable", "several metres away"),
    (9.5, "a large room", "spacious", "a long way off"),
    (np.inf, "a huge hall", "vast", "far in the distance"),
)
"""The maximum room length in metres, and the caption phrases that apply up to it."""


def build_room(rng: Rng) -> Scene:
    """Sample a furnished room and a camera pose."""
    length = float(np.exp(rng.uniform(np.log(3.2), np.log(12))))
    half_width, height = max(1.4, length * rng.uniform(0.3, 0.42)), 2.3 + 0.1 * length + rng.uniform(-0.1, 0.2)
    wall_colour = sample_colour(rng, _WALL_COLOURS)
    floor = (
        (sample_colour(rng, WOOD_COLOURS), textures.sample_planks)
        if rng.random() < 0.75
        else ((0.78, 0.76, 0.71), textures.sample_tiles)
    )
    solids = [
        Solid((-half_width - 1, -1, -2), (half_width + 1, 0, length + 1), *floor),
        Solid((-half_width - 1, height, -2), (half_width + 1, height + 1, length + 1), (1.12, 1.1, 1.06)),
    ]
    walls: list[tuple[float, Callable[[Vector], Vector]]] = [
        (2 * half_width, lambda p: (p[0] - half_width, p[1], length - p[2])),
        (length - 2.2, lambda p: (p[2] - half_width, p[1], length - 1 - p[0])),
        (length - 2.2, lambda p: (half_width - p[2], p[1], length - 1 - p[0])),
    ]
    for wall_index, (wall_length, transform) in enumerate(walls):
        parts = [
            Solid((-2, -1, -1), (wall_length + 4, height + 1, 0), wall_colour),
            Solid((-2, 0, 0), (wall_length + 4, 0.1, 0.02), WHITE),
        ]
        parts += _furnish_wall(
            rng,
            wall_length,
            (furniture.build_sofa, furniture.build_bed, furniture.build_desk, furniture.build_sideboard)
            if wall_index == 0
            else _SIDE_WALL_BUILDERS,
        )
        solids += [_transform_solid(part, transform) for part in parts]
    solids += _furnish_floor(rng, half_width, length, height)
    _, size_phrase, adjective, distance_phrase = next(row for row in _SIZE_PHRASES if length < row[0])

    def compose_captions(visible_counts: Counter[str]) -> tuple[str, ...]:
        objects = [f"a {name}" if count == 1 else f"{name}s" for name, count in visible_counts.most_common(4)] or [
            "bare walls"
        ]
        object_list = " and ".join(filter(None, (", ".join(objects[:-1]), objects[-1])))
        floor_material = "wooden" if floor[1] is textures.sample_planks else "tiled"
        return (
            f"{size_phrase.capitalize()} with {object_list}.",
            f"A {adjective} indoor space whose far wall is {distance_phrase}.",
            f"A photo of {objects[0]} in {size_phrase} with a {floor_material} floor.",
        )

    eye = (rng.uniform(-0.3, 0.3) * half_width, rng.uniform(1.25, 1.6), 0)
    sun = (rng.choice([-1, 1]) * rng.uniform(0.3, 0.7), 1, -rng.uniform(0.3, 0.7))
    yaw = rng.uniform(-0.35, 0.35) - eye[0] / length
    return Scene(
        solids, eye, yaw, rng.uniform(0.06, 0.2), sun, (-half_width, half_width, 0, length), height, compose_captions
    )


def _transform_solid(part: Solid, transform: Callable[[Vector], Vector]) -> Solid:
    corner, opposite_corner = transform(part.low), transform(part.high)
    return replace(part, low=tuple(map(min, corner, opposite_corner)), high=tuple(map(max, corner, opposite_corner)))


def _translate_solids(parts: list[Solid], x: float, z: float = 0) -> list[Solid]:
    return [_transform_solid(part, lambda p: (p[0] + x, p[1], p[2] + z)) for part in parts]


def _furnish_wall(
    rng: Rng, wall_length: float, first_builders: tuple[Callable[[Rng], Furniture], ...]
) -> Iterator[Solid]:
    """Yield furniture along one wall, with a window or a painting above low items."""
    start, builders = rng.uniform(0.05, 0.4), first_builders
    for _ in range(12):
        width, parts = builders[rng.integers(len(builders))](rng)
        if start + width < wall_length:
            if width > 1 and max(part.high[1] for part in parts) < 1.2:
                parts += furniture.build_window(rng, width) if rng.random() < 0.6 else furniture.build_painting(width)
            yield from _translate_solids(parts, start)
            start, builders = start + width + rng.uniform(0.1, 0.6), _SIDE_WALL_BUILDERS


def _furnish_floor(rng: Rng, half_width: float, length: float, height: float) -> Iterator[Solid]:
    """Yield rugs along the centre line of the room, each with a ceiling light and, if it fits, a table."""
    rug_half_width = min(half_width - 0.7, 1.2)
    for z in np.arange(length - 2.6 - rng.uniform(0, 0.5), min(1.5, length - 3.2), -3.0):
        x, wood = rng.uniform(-1, 1) * (half_width - rug_half_width - 0.7) * 0.7, sample_colour(rng, WOOD_COLOURS)
        yield Solid(
            (x - rug_half_width, 0, z - 0.4),
            (x + rug_half_width, 0.015, z + 1.3),
            sample_colour(rng, CLOTH_COLOURS),
            textures.sample_rug,
            name="rug",
        )
        yield Solid(
            (x - 0.25, height - 0.1, z),
            (x + 0.25, height + 0.1, z + 0.5),
            (1, 0.99, 0.92),
            textures.sample_emissive,
            True,
        )
        if length > 6 and rng.random() < 0.6:
            yield from _translate_solids(furniture.build_table(1.3, 0.85, 0.75, wood, "dining table"), x - 0.65, z)
            for side, back in ((-1.05, 0), (0.63, 0.38)):
                chair = [
                    *furniture.build_table(0.42, 0.42, 0.46, wood, "chair"),
                    Solid((back, 0.46, 0), (back + 0.04, 0.9, 0.42), wood),
                ]
                yield from _translate_solids(chair, x + side, z + 0.2)
        elif length > 4:
            yield from _translate_solids(furniture.build_table(0.9, 0.5, 0.42, wood, "coffee table"), x - 0.45, z)
