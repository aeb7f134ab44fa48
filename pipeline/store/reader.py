"""Read a finished split. Data is loaded on first use and checked against its hash."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ..data import Box, Camera, Depth, Frame, Split, get_training_protocol, load_image
from ..data.geometry import resize_map
from ..errors import DepthcalError
from ..utils.hashing import hash_bytes, serialize_json
from .filesystem import Storage
from .index import FRAMES_PER_PAGE, Entry, read_page
from .keys import RowLocations, factorize_values, make_keys
from .shard import Shard

MIN_THREADED_BYTES = 1 << 23
"""Smaller local reads finish before a thread pool would start."""


class FrameTable(NamedTuple):
    """The concatenated `frames` pages, with one item for each frame. `text` has one for each caption."""

    image: list[str]
    depth: list[str]
    group: list[str]
    camera: list[list[float] | None]
    caption_count: list[int]
    maps: RowLocations
    text: RowLocations


class CachedSplit:
    """The frames of a split in list order, or a consecutive range of them. Instances are thread-safe."""

    def __init__(self, storage: Storage, index: dict[str, Any], span: range | None = None) -> None:
        self.entry = Entry.from_json(index)
        self.root = Path(index["root"])
        """The data set's directory at the time of extraction."""
        self.standard: bool | None = index["standard"]
        self.limited: bool = index["limited"]
        self.views_per_frame: int = index.get("views", 0)
        self.storage, self.index = storage, index
        self._span = range(index["frames"]) if span is None else span
        self._shards: dict[str, Shard] = {}
        self._caption_page: tuple[int, list[list[str]]] = -1, []

    def __len__(self) -> int:
        return len(self._span)

    def iterate_parts(self, size: int = FRAMES_PER_PAGE) -> Iterator[Self]:
        """Yield consecutive ranges of `size` items, each of which loads only its own data."""
        for start in range(0, len(self), size):
            yield type(self)(self.storage, self.index, self._span[start : start + size])

    @cached_property
    def digest(self) -> str:
        """A hash of the content. It does not depend on views, or on the location of the cache or the data set."""
        pages = [[page["frames"], page["captions"]] for page in self.index["pages"]]
        features = [[name, self.index["features"][name]["shards"]] for name in self.extra_feature_names]
        return hash_bytes(serialize_json([pages, self._span.start, self._span.stop, *features]))

    @property
    def images(self) -> list[str]:
        return self._table.image

    @property
    def depth_files(self) -> list[str]:
        """The ground truth's paths, relative to `root`."""
        return self._table.depth

    @property
    def groups(self) -> list[str]:
        return self._table.group

    @cached_property
    def focals(self) -> np.ndarray:
        """(N,) fy in image pixels, NaN where it is unknown."""
        return np.array([camera[1] if camera else np.nan for camera in self._table.camera], np.float64)

    @property
    def relative_focals(self) -> np.ndarray:
        """float32 (N,) `focals` divided by the short side of the window."""
        return (self.focals / self._window_shapes.min(axis=1)).astype(np.float32)

    def get_camera(self, i: int) -> Camera | None:
        """Return the intrinsics of item `i` in image pixels, or None if they are unknown."""
        return Camera(*values) if (values := self._table.camera[i]) else None

    @property
    def depth_is_integer(self) -> bool:
        """Whether all ground truth is uint16."""
        return all(shard.arrays["depth"]["dtype"] == "<u2" for shard in self._map_shards)

    @cached_property
    def image_hashes(self) -> list[str]:
        """Hashes of the decoded pixels."""
        return self._gather_attribute("image_hash")

    def read_image_keys(self) -> np.ndarray:
        """Return a compact key (N,) for each of `image_hashes`, loading one page at a time."""
        return make_keys(value for part in self.iterate_parts() for value in part.image_hashes)

    @cached_property
    def sizes(self) -> np.ndarray:
        """(N, 2) height and width of the whole images."""
        return np.array(self._gather_attribute("size"))

    @cached_property
    def windows(self) -> np.ndarray:
        """(N, 4) top, bottom, left and right of the backbone's input, in image pixels."""
        return np.array(self._gather_attribute("window"))

    @cached_property
    def valid_pixels(self) -> np.ndarray:
        """(N,) pixel counts under the training mask."""
        return np.array(self._gather_attribute("valid_pixels"))

    @cached_property
    def per_metre(self) -> np.ndarray:
        return np.array(self._gather_attribute("per_metre"), np.float64)

    @cached_property
    def oracle(self) -> np.ndarray:
        """float64 (N, 2): unclamped alpha and beta under the training mask, NaN with no valid pixel."""
        return self._gather_array(self._table.maps, "oracle")

    @cached_property
    def precision(self) -> str:
        """The backbone's compute precision. If shards differ, their values are joined with +."""
        return "+".join(sorted({shard.attributes["precision"] for shard in self._map_shards}))

    @property
    def extra_feature_names(self) -> tuple[str, ...]:
        """The names that `extract --features` added."""
        return tuple(sorted(self.index.get("features", ())))

    @property
    def feature_names(self) -> tuple[str, ...]:
        """Every name that `read_features` accepts."""
        stored_names = self._get_shard(self._table.maps.shards[0]).feature_names
        return tuple(dict.fromkeys((*stored_names, "aspect", *self.extra_feature_names)))

    def read_features(self, name: str) -> np.ndarray:
        """Return float32 (N, D). "aspect" is the window's width divided by its height."""
        if name == "aspect":
            heights, widths = self._window_shapes.T
            return (widths / heights).astype(np.float32)[:, None]
        if name in self.extra_feature_names:
            shards = self.index["features"][name]["shards"]
            return self._gather_array(
                RowLocations(shards, *np.divmod(self._frame_indices, FRAMES_PER_PAGE))[:], "values"
            )
        if name not in self.feature_names:
            raise DepthcalError(
                f"{self.entry.dataset}/{self.entry.split} has no feature {name!r}; it has "
                f"{', '.join(self.feature_names)}. To add it, run "
                f"`{self.entry.format_command(self.storage.url)} --features {name}=PATH`."
            )
        return self._gather_array(self._table.maps, f"features/{name}")

    def read_sketches(self, out: np.ndarray | None = None) -> np.ndarray:
        """Return float32 (3, N, 1024): Y, metres and weight."""
        if out is None:
            plane_count, cell_count = self._get_shard(self._table.maps.shards[0]).arrays["sketch"]["shape"][1:]
            out = np.empty((plane_count, len(self), cell_count), np.float32)
        self._gather_array(self._table.maps, "sketch", out.swapaxes(0, 1))
        return out

    def read_maps(self, i: int) -> tuple[np.ndarray, Depth]:
        """Return float16 Y and the ground truth of item `i`. Both cover its window, at the depth map's resolution."""
        shard, row = self._locate_maps(i)
        return shard.read_row("y", row), Depth(shard.read_row("depth", row), shard.attributes["per_metre"][row])

    def read_window_y(self, i: int) -> np.ndarray:
        """Return float32 Y of frame `i` at the size of its window, upsampled if the depth map is smaller."""
        shard, row = self._locate_maps(i)
        return resize_map(shard.read_row("y", row), Box(*shard.attributes["window"][row]).shape)

    def read_training_pixels(self, i: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Return Y and depth of the `valid_pixels[i]` pixels under the training mask, and depth units per metre."""
        y, depth = self.read_maps(i)
        protocol = get_training_protocol(self.entry.dataset)
        y, values = protocol.select_pixels(y, depth, self.sizes[i], Box(*self.windows[i]))
        if len(values) != self.valid_pixels[i]:
            y, values = y[is_valid := values > 0], values[is_valid]
        return y, values, depth.per_metre

    def read_image(self, i: int) -> np.ndarray:
        """Return the image of item `i`, uint8 (H, W, 3), from the data set's files."""
        frame = Frame(self.images[i], self.depth_files[i], self.groups[i])
        split = Split(self.entry.dataset, self.entry.split, self.root, (frame,), self.index["depth_scale"])
        return load_image(split, frame)

    def read_captions(self, i: int) -> tuple[str, ...]:
        """Return the captions of item `i`. Evaluation uses the first."""
        page_index, row = divmod(int(self._frame_indices[i]), FRAMES_PER_PAGE)
        if (page := self._caption_page)[0] != page_index:
            page_hash = self.index["pages"][page_index]["captions"]
            page = self._caption_page = page_index, read_page(self.storage, page_hash)["captions"]
        return tuple(page[1][row])

    def get_caption_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (rows, offsets): item i's captions are rows `rows[offsets[i]:offsets[i + 1]]` of the embeddings."""
        return self._distinct_captions[1], np.cumsum([0, *self._table.caption_count])

    @property
    def embedding_shape(self) -> tuple[int, int]:
        return len(self._distinct_captions[0].row), len(self.probe)

    def read_embeddings(self, out: np.ndarray | None = None) -> np.ndarray:
        """Return float16 (U, D), with one row for each distinct caption."""
        return self._gather_array(self._distinct_captions[0], "embedding", out)

    def count_truncated_captions(self) -> int:
        """Count the captions that exceed the text encoder's context length."""
        locations, rows = self._distinct_captions
        return int(self._gather_array(locations, "cut")[rows].sum())

    @cached_property
    def probe(self) -> np.ndarray:
        """float32 (D,): the embedding of the reference caption."""
        return self._get_shard(self._table.text.shards[0]).read_row("probe", 0)

    @cached_property
    def _frame_indices(self) -> np.ndarray:
        """Each item's frame index in the whole split."""
        return np.arange(self._span.start, self._span.stop)

    @property
    def _window_shapes(self) -> np.ndarray:
        return self.windows[:, 1::2] - self.windows[:, ::2]

    @cached_property
    def _table(self) -> FrameTable:
        return self._read_table()

    def _read_pages(self, kind: str) -> tuple[list[dict[str, Any]], int]:
        """Return the pages of this kind that cover the items, and the index of their first frame."""
        first_page, last_page = self._frame_indices[[0, -1]] // FRAMES_PER_PAGE
        pages = [read_page(self.storage, hashes[kind]) for hashes in self.index["pages"][first_page : last_page + 1]]
        return pages, first_page * FRAMES_PER_PAGE

    def _read_table(self) -> FrameTable:
        pages, first_frame = self._read_pages("frames")
        rows = self._frame_indices - first_frame
        names = "image", "depth", "group", "camera", "caption_count"
        columns = {name: [value for page in pages for value in page[name]] for name in names}
        all_counts = np.array(columns["caption_count"])
        counts = all_counts[rows]
        caption_indices = np.repeat(all_counts.cumsum()[rows] - counts.cumsum(), counts) + np.arange(counts.sum())
        return FrameTable(
            **{name: [column[row] for row in rows.tolist()] for name, column in columns.items()},
            maps=RowLocations.from_json([page["maps"] for page in pages])[rows],
            text=RowLocations.from_json([page["text"] for page in pages])[caption_indices],
        )

    @cached_property
    def _distinct_captions(self) -> tuple[RowLocations, np.ndarray]:
        """The distinct captions in order of first use, and each caption's index among them."""
        text = self._table.text
        first_indices, rows = factorize_values(text.shard << 32 | text.row)
        return text[first_indices], rows

    @cached_property
    def _map_shards(self) -> list[Shard]:
        return list(self.storage.map_concurrently(self._get_shard, self._table.maps.shards))

    def _get_shard(self, path: str) -> Shard:
        return self._shards.get(path) or self._shards.setdefault(path, Shard(self.storage, path))

    def _locate_maps(self, i: int) -> tuple[Shard, int]:
        path, row = self._table.maps.get_location(i)
        return self._get_shard(path), row

    def _gather_attribute(self, name: str) -> list[Any]:
        columns, maps = [shard.attributes[name] for shard in self._map_shards], self._table.maps
        return [columns[shard][row] for shard, row in zip(maps.shard.tolist(), maps.row.tolist(), strict=True)]

    def _gather_array(self, locations: RowLocations, name: str, out: np.ndarray | None = None) -> np.ndarray:
        layout = self._get_shard(locations.shards[0]).arrays[name]
        values = np.empty((len(locations.row), *layout["shape"][1:]), layout["dtype"]) if out is None else out

        def copy_rows(group: tuple[str, np.ndarray]) -> None:
            path, indices = group
            start = int((rows := locations.row[indices]).min())
            values[indices] = self._get_shard(path).read(name, start, int(rows.max()) + 1)[rows - start]

        is_small = self.storage.local and values.nbytes < MIN_THREADED_BYTES
        list((map if is_small else self.storage.map_concurrently)(copy_rows, locations.group_by_shard()))
        return values
