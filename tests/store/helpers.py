"""Corrupt a cache, and compare caches."""

import numpy as np

from depthcal.store import Cache


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 4
    path.write_bytes(data)


CORRUPTIONS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 4]),
    "flipped": flip_bit,
}


def read_files(directory):
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def read_split(split):
    """Return everything that a reader can load from a split."""
    names = "images groups image_hashes sizes windows focals oracle valid_pixels per_metre probe"
    maps = [split.read_maps(i) for i in range(len(split))]
    return {name: getattr(split, name) for name in names.split()} | {
        "y": [y for y, _ in maps],
        "depth": [depth.values for _, depth in maps],
        "features": {name: split.read_features(name) for name in split.feature_names},
        "sketches": split.read_sketches(),
        "captions": [split.read_captions(i) for i in range(len(split))],
        "embeddings": split.read_embeddings()[split.get_caption_rows()[0]],
    }


def open_splits(url):
    """Return the splits by name, and their views as "<name> views"."""
    cache = Cache(url)
    splits = {entry.split: cache.open(entry) for entry in cache.list_entries()}
    return splits | {f"{name} views": views for name, split in splits.items() if (views := cache.open_views(split))}


def read_cache(url):
    return {name: read_split(split) for name, split in open_splits(url).items()}


def assert_cache_equal(url, expected):
    def compare_values(actual, expected):
        if isinstance(expected, dict):
            assert actual.keys() == expected.keys()
            for name in expected:
                compare_values(actual[name], expected[name])
        elif isinstance(expected, list) and not isinstance(expected[0], np.ndarray):
            assert actual == expected
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)

    compare_values(read_cache(url), expected)
