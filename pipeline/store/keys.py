"""Row keys, and the lookup from a key to its shard and row."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from ..data import Frame
from .filesystem import CacheCorruptionError, Storage
from .shard import Shard

KEY_DTYPE = np.dtype("S16")
"""A 128-bit hash of every input of a row, except the frozen model."""
_BLOCK_KEYS = 1 << 16
"""Large key arrays are processed in blocks, which bounds the size of temporary arrays."""


def make_keys(texts: Iterable[str]) -> np.ndarray:
    """Return the key of each text."""
    return np.fromiter((xxhash.xxh3_128_digest(text.encode("utf-8", "surrogatepass")) for text in texts), KEY_DTYPE)


def make_caption_keys(frames: Iterable[Frame]) -> np.ndarray:
    """Return the keys of all captions of `frames`, in order."""
    return make_keys(caption for frame in frames for caption in frame.captions)


def derive_keys(keys: np.ndarray, suffixes: Iterable[object]) -> np.ndarray:
    """Return a key for each pair of a key and a further input."""
    return make_keys(f"{key.hex()} {suffix}" for key, suffix in zip(keys, suffixes, strict=True))


def mark_first_occurrences(keys: np.ndarray) -> np.ndarray:
    """Return a mask that is True at the first occurrence of each distinct key."""
    order, is_first = np.argsort(keys, kind="stable"), np.ones(len(keys), bool)
    for start in range(0, len(keys), _BLOCK_KEYS):
        indices = order[start : start + _BLOCK_KEYS + 1]
        sorted_keys = keys[indices]
        is_first[indices[1:]] = sorted_keys[1:] != sorted_keys[:-1]
    return is_first


def factorize_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending indices of each distinct value's first occurrence, and each value's rank among those."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.sort(first_indices), np.argsort(np.argsort(first_indices))[inverse]


@dataclass(frozen=True)
class RowLocations:
    """Item i is row `row[i]` of the shard at `shards[shard[i]]`."""

    shards: Sequence[str]
    shard: np.ndarray
    row: np.ndarray

    def __getitem__(self, selection: slice | np.ndarray) -> "RowLocations":
        """Shards are listed in order of first use, so the result does not depend on which job finished first."""
        first_indices, shard = factorize_values(self.shard[selection])
        return RowLocations([self.shards[i] for i in self.shard[selection][first_indices]], shard, self.row[selection])

    def get_location(self, index: int) -> tuple[str, int]:
        """Return the shard path and the row of item `index`."""
        return self.shards[self.shard[index]], int(self.row[index])

    def to_json(self) -> dict[str, Any]:
        return {"shards": self.shards, "shard": self.shard.tolist(), "row": self.row.tolist()}

    @staticmethod
    def from_json(parts: Sequence[dict[str, Any]]) -> "RowLocations":
        """Concatenate results of `to_json`."""
        numbers: dict[str, int] = {}
        shard = [np.array([numbers.setdefault(s, len(numbers)) for s in p["shards"]])[p["shard"]] for p in parts]
        return RowLocations(list(numbers), np.concatenate(shard), np.concatenate([part["row"] for part in parts]))

    def group_by_shard(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each shard's path with the indices of its items."""
        ends = np.cumsum(np.bincount(self.shard))
        return zip(self.shards, np.split(np.argsort(self.shard, kind="stable"), ends[:-1]), strict=True)


class ShardKeyIndex:
    """The rows of the shards at `paths`, by key. If several shards contain a key, the first is used."""

    def __init__(self, storage: Storage, paths: Sequence[str]) -> None:
        self.errors: dict[str, CacheCorruptionError] = {}
        """The shards that were skipped as unfinished or corrupt."""

        def read_keys(path: str) -> bytes:
            try:
                return Shard(storage, path).read("key").tobytes()
            except CacheCorruptionError as error:
                self.errors[path] = error
                return b""

        buffer, offsets = bytearray(), [0]
        for data in storage.map_concurrently(read_keys, paths):
            buffer += data
            offsets.append(len(buffer) // KEY_DTYPE.itemsize)
        self._paths, self._offsets = paths, np.array(offsets)
        self._keys = np.frombuffer(buffer, KEY_DTYPE)
        self._order = np.argsort(self._keys, kind="stable")

    def match_keys(self, keys: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Return a mask of the `keys` that are present, and the paths of the shards that supply them."""
        is_present, is_used = np.zeros(len(keys), bool), np.zeros(len(self._paths), bool)
        for start in range(0, len(keys) if len(self._keys) else 0, _BLOCK_KEYS):
            block = slice(start, start + _BLOCK_KEYS)
            positions = self._find_positions(keys[block])
            is_present[block] = self._keys[positions] == keys[block]
            is_used[self._find_shards(positions[is_present[block]])] = True
        return is_present, [self._paths[i] for i in np.flatnonzero(is_used).tolist()]

    def locate_keys(self, keys: np.ndarray) -> RowLocations:
        """Return the locations of `keys`. Raise `CacheCorruptionError` if a shard was lost after it was planned on."""
        if self.errors:
            raise next(iter(self.errors.values()))
        positions = self._find_positions(keys)
        shard = self._find_shards(positions)
        return RowLocations(self._paths, shard, positions - self._offsets[shard])[:]

    def _find_positions(self, keys: np.ndarray) -> np.ndarray:
        return self._order[np.searchsorted(self._keys, keys, sorter=self._order).clip(max=len(self._keys) - 1)]

    def _find_shards(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._offsets, positions, side="right") - 1
