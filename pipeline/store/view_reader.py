"""Read the views of a finished split."""

from functools import cached_property
from typing import Any

import numpy as np

from ..data import Box, Camera
from ..utils.hashing import hash_bytes, serialize_json
from .filesystem import Storage
from .keys import RowLocations
from .reader import CachedSplit, FrameTable
from .views import View


class CachedViews(CachedSplit):
    """The views of a split, frame by frame.

    Features, sketches, oracles, sizes and intrinsics are the view's own. Image names, image hashes, groups, captions
    and extra features are those of its frame. `read_maps` returns (1, P) arrays with a sample of the valid pixels,
    followed by zeros.
    """

    def __init__(self, storage: Storage, index: dict[str, Any], span: range | None = None) -> None:
        super().__init__(storage, index, range(index["frames"] * index["views"]) if span is None else span)

    @property
    def parent_indices(self) -> np.ndarray:
        """(N,) the index of each view's frame in the split."""
        return self._frame_indices

    @cached_property
    def digest(self) -> str:
        """A hash of the content of the views and their frames."""
        frames_digest = CachedSplit(self.storage, self.index).digest
        pages = [page["views"] for page in self.index["pages"]]
        return hash_bytes(serialize_json([frames_digest, pages, self._span.start, self._span.stop]))

    def get_view(self, i: int) -> View:
        shard, row = self._locate_maps(i)
        return View(Box(*shard.attributes["crop"][row]), shard.attributes["flipped"][row])

    def get_camera(self, i: int) -> Camera | None:
        shard, row = self._locate_maps(i)
        camera = super().get_camera(i)
        return camera and self.get_view(i).transform_camera(camera, shard.attributes["frame_size"][row])

    def read_image(self, i: int) -> np.ndarray:
        return np.ascontiguousarray(self.get_view(i).crop_image(super().read_image(i)))

    def read_window_y(self, i: int) -> np.ndarray:
        raise NotImplementedError("Views store a sample of their pixels, not a map. Use read_training_pixels.")

    def read_training_pixels(self, i: int) -> tuple[np.ndarray, np.ndarray, float]:
        (y, depth), pixel_count = self.read_maps(i), self.valid_pixels[i]
        return y[0, :pixel_count], depth.values[0, :pixel_count], depth.per_metre

    @cached_property
    def _frame_indices(self) -> np.ndarray:
        return np.arange(self._span.start, self._span.stop) // self.views_per_frame

    def _read_table(self) -> FrameTable:
        pages, first_frame = self._read_pages("views")
        start = self._span.start - first_frame * self.views_per_frame
        maps = RowLocations.from_json([page["maps"] for page in pages])[start : start + len(self)]
        return super()._read_table()._replace(maps=maps)
