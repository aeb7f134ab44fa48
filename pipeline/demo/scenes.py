"""Rendered rooms and streets with ground-truth depth and captions, used by the demo and the tests."""

import json
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from ..data.captions import write_captions
from .renderer import render_view
from .rooms import build_room
from .streets import build_street
from .types import Rendering

Kind = Literal["rooms", "streets"]

DEPTH_SCALES = {"rooms": 1000, "streets": 256}
FOCAL = {"rooms": 0.8, "streets": 0.7}
"""The focal length as a fraction of the long side of the image."""


def render_scene(kind: Kind, seed: int | list[int], size: tuple[int, int] = (240, 320)) -> Rendering:
    """Render one scene at `size` (height, width). The geometry depends only on `kind` and `seed`."""
    build_scene = {"rooms": build_room, "streets": build_street}[kind]
    return render_view(build_scene(np.random.default_rng(seed)), size, FOCAL[kind] * max(size))


def render_dataset(
    root: Path | str, kind: Kind, train: int, test: int, size: tuple[int, int] = (240, 320), seed: int = 0
) -> Path:
    """Write `train` training frames and `test` test frames under `root`, and return `root`.

    The layout is that of a custom data set: {train,test}/{rgb,depth}/, captions.jsonl and intrinsics.json.
    """
    root, captions = Path(root), {}
    for split_index, (split, count) in enumerate((("train", train), ("test", test))):
        for index in range(count):
            scene = render_scene(kind, [seed, split_index, index], size)
            name = f"{index:04d}-{kind[:-1]}.png"
            stored_depth = np.rint(scene.depth * DEPTH_SCALES[kind]).astype(np.uint16)
            for directory_name, pixels in (("rgb", scene.pixels), ("depth", stored_depth)):
                (root / split / directory_name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(root / split / directory_name / name, compress_level=1)
            captions[f"{split}/rgb/{name}"] = scene.captions
    write_captions(root / "captions.jsonl", captions)
    focal, (height, width) = FOCAL[kind] * max(size), size
    intrinsics = {"fx": focal, "fy": focal, "cx": (width - 1) / 2, "cy": (height - 1) / 2}
    (root / "intrinsics.json").write_text(json.dumps(intrinsics | {"depth_scale": DEPTH_SCALES[kind]}) + "\n")
    return root
