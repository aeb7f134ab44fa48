"""Detect changes to the ground truth or the imported data of cached frames, which invalidate trained heads."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from .external import get_relative_depth_name
from .filesystem import CacheCorruptionError, Storage
from .index import INDEX_FILE, Entry, serialize_with_checksum, try_read_index
from .keys import KEY_DTYPE
from .reader import CachedSplit

COMPARED_FRAME_COUNT, CHANGED_FRACTION, CHANGE_TOLERANCE = 64, 0.1, 0.01
"""Data has changed if, in this many frames, over this fraction differ by more than this relative amount."""
LEADING_FRAME_COUNT, SPACED_FRAME_COUNT = 8, 256
"""A removal record samples the first frames, which `--limit` keeps, and evenly spaced ones."""


def get_removal_record_path(dataset: str, split: str) -> str:
    return f"removed/{dataset}/{split}.json"


def write_removal_records(storage: Storage, dataset: str) -> None:
    """Record a sample of each split's mean depths, so that a later extraction can be compared with it."""
    for split in storage.list_names(f"splits/{dataset}"):
        if not (index := _find_newest_index(storage, dataset, split)):
            continue
        record = {"ground_truth_changed": index.get("ground_truth_changed", 0.0), "keys": "", "mean_depth": []}
        with suppress(CacheCorruptionError):  # a corrupt split must be removable
            keys = CachedSplit(storage, index).read_image_keys()
            spaced_frames = np.linspace(0, len(keys) - 1, SPACED_FRAME_COUNT).astype(int)
            frames = np.union1d(np.arange(min(len(keys), LEADING_FRAME_COUNT)), spaced_frames)
            mean_depth = _compute_mean_depth(_read_sketches(storage, index, frames))
            record |= {"keys": keys[frames].tobytes().hex(), "mean_depth": mean_depth.tolist()}
        storage.write(get_removal_record_path(dataset, split), serialize_with_checksum(record))


def find_change_time(storage: Storage, index: dict[str, Any], previous: dict[str, Any] | None) -> tuple[float, bool]:
    """Return the `ground_truth_changed` time of the new `index`, and whether this extraction changed it.

    It is compared with the `previous` index of its entry, else with the split's newest index under other models, else
    with the split's removal record.
    """
    entry = Entry.from_json(index)
    if earlier := previous or _find_newest_index(storage, entry.dataset, entry.split):
        compare_maps = bool(previous and get_relative_depth_name(entry.backbone))
        has_changed = _differs_from_index(storage, index, earlier, compare_maps)
    elif earlier := try_read_index(storage, get_removal_record_path(entry.dataset, entry.split)):
        has_changed = _differs_from_record(storage, index, earlier)
    else:
        return 0.0, False
    return time.time() if has_changed else earlier.get("ground_truth_changed", 0.0), has_changed


def has_feature_changed(storage: Storage, index: dict[str, Any], previous: dict[str, Any], name: str) -> bool:
    """Return whether the extra feature `name` differs for the images that both indexes contain."""
    if index["features"][name]["shards"] == previous["features"][name]["shards"]:
        return False
    try:
        old_frames, frames = _match_frames(storage, index, CachedSplit(storage, previous).read_image_keys())
        if not len(frames):
            return False
        old, new = _read_features(storage, previous, old_frames, name), _read_features(storage, index, frames, name)
    except CacheCorruptionError:  # the old values are lost, but equal frames and values would give equal shards
        return previous["source"] == index["source"]
    return old.shape != new.shape or bool(_mark_changed_rows(old, new).mean() > CHANGED_FRACTION)


def _find_newest_index(storage: Storage, dataset: str, split: str) -> dict[str, Any] | None:
    directory = f"splits/{dataset}/{split}"
    indexes = (try_read_index(storage, f"{directory}/{name}/{INDEX_FILE}") for name in storage.list_names(directory))
    return max((x for x in indexes if x and x["frames"]), key=lambda index: index["written"], default=None)


def _differs_from_index(storage: Storage, index: dict[str, Any], earlier: dict[str, Any], compare_maps: bool) -> bool:
    if earlier["source"] == index["source"] and not compare_maps:
        return False
    try:
        old_frames, frames = _match_frames(storage, index, CachedSplit(storage, earlier).read_image_keys())
        if not len(frames):
            return False
        old, new = _read_sketches(storage, earlier, old_frames), _read_sketches(storage, index, frames)
    except CacheCorruptionError:  # the old rows are lost, so only their description can be compared
        return earlier["depth_scale"] != index["depth_scale"]
    is_changed = _mark_changed_depths(_compute_mean_depth(old), _compute_mean_depth(new))
    if compare_maps:
        is_changed |= _mark_changed_rows(old[0], new[0])
    return bool(is_changed.mean() > CHANGED_FRACTION)


def _differs_from_record(storage: Storage, index: dict[str, Any], record: dict[str, Any]) -> bool:
    old_frames, frames = _match_frames(storage, index, np.frombuffer(bytes.fromhex(record["keys"]), KEY_DTYPE))
    if not len(frames):
        return False
    mean_depth = _compute_mean_depth(_read_sketches(storage, index, frames))
    return bool(_mark_changed_depths(np.array(record["mean_depth"])[old_frames], mean_depth).mean() > CHANGED_FRACTION)


def _match_frames(storage: Storage, index: dict[str, Any], old_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in `old_keys` and in `index` of a sample of the images that both contain."""
    _, old_frames, frames = np.intersect1d(old_keys, CachedSplit(storage, index).read_image_keys(), return_indices=True)
    return old_frames[:COMPARED_FRAME_COUNT], frames[:COMPARED_FRAME_COUNT]


def _read_sketches(storage: Storage, index: dict[str, Any], frames: Iterable[int]) -> np.ndarray:
    return np.hstack([CachedSplit(storage, index, range(i, i + 1)).read_sketches() for i in frames])


def _read_features(storage: Storage, index: dict[str, Any], frames: Iterable[int], name: str) -> np.ndarray:
    return np.vstack([CachedSplit(storage, index, range(i, i + 1)).read_features(name) for i in frames])


def _compute_mean_depth(sketches: np.ndarray) -> np.ndarray:
    return (sketches[1] * sketches[2]).sum(1)


def _mark_changed_rows(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.abs(new - old).sum(1) > CHANGE_TOLERANCE * np.abs(old).sum(1)


def _mark_changed_depths(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.abs(new - old) > CHANGE_TOLERANCE * old
