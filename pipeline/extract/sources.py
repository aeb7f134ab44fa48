"""Identify frames by the contents of their files, so that a change is detected and a move is not."""

import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np

from ..data import Frame, Split, list_frame_files
from ..store.index_writer import SourceKeys
from ..store.keys import KEY_DTYPE, make_keys
from ..utils.concurrency import map_in_threads
from ..utils.hashing import hash_file
from ..utils.progress import Progress

REVISION = 1
"""Part of every frame's key. Increment it when the same files give different ground truth, oracles or sketches."""
_BATCH_FRAMES = 256
_CACHED_FILE_COUNT = 256


def identify_frames(split: Split, previous: SourceKeys, failed: dict[str, str], progress: Progress) -> SourceKeys:
    """Return each frame's key and stamp, and add the frames that cannot be extracted to `failed`.

    A frame's files are read only if its stamp is not in `previous`.
    """
    order = np.argsort(previous.stamps)
    keys, stamps = np.zeros((2, len(split.frames)), KEY_DTYPE)
    # One archive, bag or video may contain every frame. The locks keep concurrent threads from each hashing it.
    get_hash, get_metadata = lru_cache(_CACHED_FILE_COUNT)(hash_file), lru_cache(_CACHED_FILE_COUNT)(_read_metadata)
    locks = [threading.Lock() for _ in range(_CACHED_FILE_COUNT)]

    def hash_file_once(path: Path) -> str:
        with locks[hash(path) % len(locks)]:
            return get_hash(path)

    def describe_frame(frame: Frame, describe_file: Callable[[Path], object]) -> str:
        try:
            files = [describe_file(path) for path in list_frame_files(split, frame)]
        except OSError as error:
            failed[frame.image] = f"Cannot read {error.filename}: {error.strerror}."
            files = []
        scale = frame.depth_scale or split.depth_scale
        return ascii((REVISION, split.dataset, scale and float(scale), frame.image, frame.depth, files))

    def identify_batch(start: int) -> int:
        frames = split.frames[start : start + _BATCH_FRAMES]
        stamps[start : start + _BATCH_FRAMES] = batch = make_keys(describe_frame(f, get_metadata) for f in frames)
        positions = np.searchsorted(previous.stamps, batch, sorter=order)
        for i, (frame, stamp, position) in enumerate(zip(frames, batch, positions, strict=True), start):
            if not frame.captions:
                failed[frame.image] = "It has no caption, and none could be generated."
            if position < len(order) and previous.stamps[order[position]] == stamp:
                keys[i] = previous.keys[order[position]]
            else:
                keys[i] = make_keys([describe_frame(frame, hash_file_once)])[0]
        return start + len(frames)

    for completed_count in map_in_threads(identify_batch, range(0, len(keys), _BATCH_FRAMES)):
        if len(keys) > _BATCH_FRAMES:
            progress(f"Checking {split.dataset}/{split.name}", completed_count, len(keys))
    return SourceKeys(keys, stamps)


def _read_metadata(path: Path) -> tuple[str, int, int, int]:
    stat = path.stat()
    return str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
