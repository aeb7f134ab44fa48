"""A valid cache of synthetic, learnable data that needs no model or image files, for tests and benchmarks.

Each frame has a scene class, encoded in its caption embeddings, which sets the range of alpha and beta. Two latent
values, encoded in its features, set their exact values. Depth follows Eq. 2 within about 5%.
"""

import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from depthcal.data import Camera, Depth, Frame, Split, get_backbone_window
from depthcal.extract.samples import FrameMetadata, summarize_frame
from depthcal.store import Entry
from depthcal.store.cache import initialize_cache
from depthcal.store.filesystem import Storage
from depthcal.store.index_writer import IndexWriter, SourceKeys, StoredRows
from depthcal.store.keys import ShardKeyIndex, make_caption_keys, make_keys
from depthcal.store.schema import FrameMaps, get_maps_directory, get_text_directory, write_maps, write_text
from depthcal.utils.concurrency import map_in_threads
from depthcal.utils.hashing import hash_bytes, serialize_json
from depthcal.utils.model_id import ModelId

KINDS = 8
SHARD_FRAMES, SHARD_CAPTIONS = 64, 4096
GROUP_FRAMES = 8


def generate_cache(
    url: str | os.PathLike[str],
    frames: int = 64,
    map_size: tuple[int, int] = (48, 64),
    captions: int = 3,
    text_width: int = 32,
    features: Mapping[str, int] | None = None,
    dataset: str = "generated",
    split: str = "train",
    repeat: int = 1,
) -> Entry:
    """Add a split to the cache at `url`, with `captions` distinct captions per frame.

    `features` maps names to widths; the other features that heads read get a small width. Each frame is listed
    `repeat` times under different names and captions, which creates a long split quickly. Splits with equal widths
    share their synthetic models, so heads trained on one generalize to the others.
    """
    widths = {"pyramid": 40, "fusion": 16, "hidden": 48, **(features or {})}
    backbone = ModelId("generated-backbone", hash_bytes(serialize_json(widths)))
    entry = Entry(dataset, split, backbone, ModelId("generated-text", hash_bytes(serialize_json(text_width))))
    initialize_cache(storage := Storage(url))
    kinds = np.tile(_create_rng(dataset, split).integers(KINDS, size=frames), repeat)
    camera = Camera(1.1 * map_size[0], 1.1 * map_size[0])
    frame_list = tuple(
        Frame(
            f"{split}/rgb/{i:07d}.png",
            f"{split}/depth/{i:07d}.png",
            f"{split}-{i // GROUP_FRAMES}",
            camera,
            tuple(f"Caption {k} of {dataset} {split} frame {i}, a scene of kind {kind}." for k in range(captions)),
        )
        for i, kind in enumerate(kinds.tolist())
    )
    keys = np.tile(make_keys(f"{dataset} {frame.image} {map_size}" for frame in frame_list[:frames]), repeat)
    text_keys = make_caption_keys(frame_list)
    projections = {name: _create_rng(name).standard_normal((3, width), np.float32) for name, width in widths.items()}
    class_embeddings = _create_rng("text").standard_normal((KINDS + 1, text_width), np.float32)

    def write_maps_shard(start: int) -> list[str]:
        shard = slice(start, min(start + SHARD_FRAMES, frames))
        rows = _generate_frames(
            _create_rng(dataset, split, start), dataset, keys[shard], kinds[shard], map_size, projections
        )
        return write_maps(storage, get_maps_directory(dataset, backbone), rows, "float32")

    def write_text_shard(start: int) -> str:
        indices = np.arange(start, min(start + SHARD_CAPTIONS, len(text_keys)))
        noise = _create_rng(dataset, split, "text", start).random((len(indices), text_width), np.float32) - 0.5
        embeddings = (class_embeddings[kinds[indices // captions]] + noise).astype(np.float16)
        truncated = np.zeros(len(indices), bool)
        return write_text(
            storage, get_text_directory(entry.text), text_keys[indices], embeddings, truncated, class_embeddings[KINDS]
        )

    writer = IndexWriter(storage, entry, Split(dataset, split, Path("generated"), frame_list, 1000.0))
    writer.mark_started(SourceKeys(keys, keys))
    maps = [path for paths in map_in_threads(write_maps_shard, range(0, frames, SHARD_FRAMES)) for path in paths]
    text = list(map_in_threads(write_text_shard, range(0, len(text_keys), SHARD_CAPTIONS)))
    rows = StoredRows(keys, ShardKeyIndex(storage, maps))
    writer.write_index(writer.write_pages(rows, ShardKeyIndex(storage, text), {}))
    return entry


def _create_rng(*seed: object) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(repr(seed).encode()))


def _generate_frames(
    random: np.random.Generator,
    dataset: str,
    keys: np.ndarray,
    kinds: np.ndarray,
    size: tuple[int, int],
    projections: dict[str, np.ndarray],
) -> Iterator[FrameMaps]:
    window = get_backbone_window(dataset, *size)
    row_basis, column_basis = (
        _create_cosine_basis(length)[part] for length, part in zip(size, window.slices, strict=True)
    )

    def sample_field() -> np.ndarray:
        """Return a smooth random field with a standard deviation of about 1."""
        return (
            row_basis @ random.standard_normal((row_basis.shape[1], column_basis.shape[1]), np.float32) @ column_basis.T
        )

    for key, kind in zip(keys, kinds, strict=True):
        hidden = np.array([*random.uniform(-1, 1, 2), 2 * kind / (KINDS - 1) - 1], np.float32)
        alpha = 0.1 * float(np.exp(0.3 * hidden[0] + 0.4 * hidden[2]))
        beta = 0.18 * float(np.exp(0.2 * hidden[1] + 0.2 * hidden[2]))
        y = 2.5 * np.exp(0.4 * sample_field())
        depth = (1000 * np.exp(0.05 * sample_field()) / (alpha * y + beta)).astype(np.uint16) & 0xFFFC
        depth[sample_field() > 1.6] = 0
        features = {
            name: hidden @ projection + random.random(projection.shape[1], np.float32) - 0.5
            for name, projection in projections.items()
        }
        features |= {"level": y.mean(keepdims=True)[0], "trim": np.ones(1, np.float32)}
        yield summarize_frame(dataset, key, FrameMetadata(key.hex(), size, window, Depth(depth, 1000.0)), y, features)


def _create_cosine_basis(length: int) -> np.ndarray:
    """Return (length, 12) cosines with amplitude 1 / frequency, scaled to unit total power."""
    weights = 1 / np.arange(1, 13)
    waves = np.cos(np.pi * np.outer(np.linspace(0, 1, length), np.arange(1, 13))) * weights
    return (waves / np.sqrt((weights**2).sum() / 2)).astype(np.float32)
