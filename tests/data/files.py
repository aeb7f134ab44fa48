"""Writers of small generated data sets, and accessors for what is read back."""

import json

import numpy as np
from PIL import Image

from depthcal.data import find_splits, load_depth


def save_array(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        Image.fromarray(array).save(path, **options)
    return path


def write_text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def make_image(size=(12, 16), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)


def write_pair(root, image, depth, size=(12, 16), stored=2000):
    save_array(root / image, make_image(size))
    save_array(root / depth, np.full(size, stored, np.uint16))


def write_frames(root, names):
    """Write rgb/ and depth/, with a constant depth of 2000 units."""
    for name in names:
        write_pair(root, f"rgb/{name}.png", f"depth/{name}.png")
    return root


def list_images(split):
    return [frame.image for frame in split.frames]


def find_all_frames(root, **options):
    """Return a custom data set as one split. Depth is in millimetres unless `depth_scale` is given."""
    (split,) = find_splits("mycam", root, split="train", **{"depth_scale": 1000} | options)
    return split


def load_metres(split, index=0):
    depth = load_depth(split, split.frames[index])
    return depth.values / depth.per_metre
