"""Write the pages and the index of one split."""

import time
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from ..data import Frame, Split
from ..utils.hashing import hash_bytes, serialize_json
from .filesystem import CacheCorruptionError, Storage
from .index import (
    FRAMES_PER_PAGE,
    INDEX_FILE,
    STARTED_FILE,
    Entry,
    get_page_path,
    read_page,
    serialize_with_checksum,
    try_read_index,
)
from .keys import KEY_DTYPE, ShardKeyIndex, make_caption_keys


class SourceKeys(NamedTuple):
    """Two hashes for each frame of a split."""

    keys: np.ndarray
    """Of its files' contents and of how they are read."""
    stamps: np.ndarray
    """The same with each file's path, size and times instead of its contents."""


class StoredRows(NamedTuple):
    """The keys of a split's rows, (frames,) or (frames, views), and the shards that contain them."""

    keys: np.ndarray
    key_index: ShardKeyIndex


def iterate_page_frames(split: Split, failed: Container[str]) -> Iterator[tuple[np.ndarray, tuple[Frame, ...]]]:
    """Yield the indices and the frames of each page. Images in `failed` are omitted."""
    numbered_frames = ((i, frame) for i, frame in enumerate(split.frames) if frame.image not in failed)
    for page in batched(numbered_frames, FRAMES_PER_PAGE):
        indices, frames = zip(*page, strict=True)
        yield np.array(indices), frames


class IndexWriter:
    """Records one run of `extract` over one split. Files that would not change are not written."""

    def __init__(self, storage: Storage, entry: Entry, split: Split) -> None:
        self.storage, self.entry, self.split = storage, entry, split
        self.previous = try_read_index(storage, f"{entry.directory}/{INDEX_FILE}")

    def read_previous_sources(self) -> SourceKeys:
        """Return the keys and stamps from the readable pages of the previous index."""
        keys, stamps = bytearray(), bytearray()
        for page_hashes in self.previous["pages"] if self.previous else ():
            with suppress(CacheCorruptionError):
                page = read_page(self.storage, page_hashes["sources"])
                keys += bytes.fromhex(page["keys"])
                stamps += bytes.fromhex(page["stamps"])
        return SourceKeys(np.frombuffer(keys, KEY_DTYPE), np.frombuffer(stamps, KEY_DTYPE))

    def mark_started(self, sources: SourceKeys) -> None:
        """Record that the frames with these keys are being extracted."""
        self._sources = sources
        self._header = {"entry": self.entry.to_json(), "source": hash_bytes(sources.keys.tobytes())}
        self.storage.write_if_changed(f"{self.entry.directory}/{STARTED_FILE}", serialize_with_checksum(self._header))

    def write_pages(
        self, maps: StoredRows, text: ShardKeyIndex, failed: Mapping[str, str], views: StoredRows | None = None
    ) -> dict[str, Any]:
        """Write the pages of all frames except `failed` (image -> error message). Return the index that names them."""
        split, pages, frame_count = self.split, [], 0
        view_count = views.keys.shape[1] if views else 0
        for indices, frames in iterate_page_frames(split, failed):
            contents: dict[str, dict[str, Any]] = {
                "frames": {
                    "image": [frame.image for frame in frames],
                    "depth": [frame.depth for frame in frames],
                    "group": [frame.group for frame in frames],
                    "camera": [(c := frame.camera) and [c.fx, c.fy, c.cx, c.cy] for frame in frames],
                    "caption_count": [len(frame.captions) for frame in frames],
                    "maps": maps.key_index.locate_keys(maps.keys[indices]).to_json(),
                    "text": text.locate_keys(make_caption_keys(frames)).to_json(),
                },
                "captions": {"captions": [frame.captions for frame in frames]},
                "sources": {name: values[indices].tobytes().hex() for name, values in self._sources._asdict().items()},
            }
            if views and view_count:
                contents["views"] = {"maps": views.key_index.locate_keys(views.keys[indices].ravel()).to_json()}
            pages.append({kind: self._write_page(content) for kind, content in contents.items()})
            frame_count += len(frames)
        is_complete = frame_count == len(split.frames)
        index = self._header | {
            "root": str(split.root.absolute()),
            "depth_scale": split.depth_scale,
            "standard": split.standard,
            "limited": split.limited,
            "failed": {} if is_complete else {f.image: failed[f.image] for f in split.frames if f.image in failed},
            "frames": frame_count,
            "pages": pages,
        }
        return index | {"views": view_count} if view_count else index

    def write_index(self, index: dict[str, Any]) -> None:
        """Publish a result of `write_pages`. An unchanged index keeps its time stamp."""
        index = index | {"written": self.previous["written"] if self.previous else 0.0}
        if serialize_json(index) != serialize_json(self.previous):
            index["written"] = time.time()
        self.storage.write_if_changed(f"{self.entry.directory}/{INDEX_FILE}", serialize_with_checksum(index))

    def _write_page(self, content: dict[str, Any]) -> str:
        page_hash = hash_bytes(data := serialize_json(content))
        self.storage.write_if_changed(get_page_path(page_hash), data)
        return page_hash
