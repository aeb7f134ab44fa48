"""The frames that heads are trained and validated on, as tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from ..kernels import Pixels


class PixelLoader(Protocol):
    """Supplies the pixels of the depth loss."""

    def iterate_batches(self, batches: Iterable[Tensor]) -> Iterator[tuple[Pixels, Tensor]]:
        """For each tensor of frame indices, yield pixels that contain those frames, and their indices in them."""


@dataclass(frozen=True)
class InMemoryPixelLoader:
    """Pixels that are all in main or device memory."""

    pixels: Pixels

    def iterate_batches(self, batches: Iterable[Tensor]) -> Iterator[tuple[Pixels, Tensor]]:
        return ((self.pixels, frames) for frames in batches)


@dataclass(frozen=True)
class Examples:
    """N rows on one device: the frames of K data sets, followed by their views."""

    features: dict[str, Tensor]
    """float32 (N, D) by name."""
    embeddings: Tensor
    """float16 (U, Dt), one row per distinct caption. The last row represents a missing caption."""
    caption_rows: Tensor
    caption_offsets: Tensor
    """Frame i's captions are rows `caption_rows[caption_offsets[i]:caption_offsets[i + 1]]` of `embeddings`."""
    sketch_planes: Tensor
    """float32 (3, N, cells): Y, metres and weight."""
    oracle: Tensor
    """float64 (N, 2): Eq. 9, unclamped."""
    focal: Tensor
    """(N,) in short sides of the frame, NaN if unknown."""
    domain: Tensor
    """(N,) the index of each frame's data set."""
    backbone: Tensor
    """(K,) the index of the first data set with the same backbone."""
    max_depth: tuple[float, ...]
    """Each data set's maximum depth in metres."""
    training: Tensor
    validation: Tensor
    """Frame indices. A frame with no valid pixel is in neither."""
    group: Tensor
    """(N,) the index of each row's group: a scene, a recording or a source. No two data sets share an index."""
    parent: Tensor
    """(N,) the frame that a row is a view of, or the row itself if it is a frame."""
    view_rows: Tensor
    view_offsets: Tensor
    """Frame i's views with a valid pixel are the rows `view_rows[view_offsets[i]:view_offsets[i + 1]]`."""
    cross_fit_domains: tuple[int, ...]
    """The data sets that have no validation split of their own."""

    @cached_property
    def sketches(self) -> Pixels:
        """A view of `sketch_planes` for the depth kernels."""
        return Pixels.from_sketches(*self.sketch_planes)

    def __getstate__(self) -> dict[str, Any]:
        # `sketches` caches NumPy views, which pickle would copy.
        return {name: value for name, value in vars(self).items() if name != "sketches"}

    def to(self, device: torch.device) -> "Examples":
        """Return the same frames on `device`."""
        tensors: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, features={name: x.to(device) for name, x in self.features.items()}, **tensors)

    def filter_by_domain(self, frames: Tensor, domain_index: int) -> Tensor:
        """Return those of `frames` that belong to one data set."""
        return frames[self.domain[frames] == domain_index]

    def filter_by_backbone(self, frames: Tensor, domain_index: int) -> Tensor:
        """Return those of `frames` that have the same backbone as one data set."""
        return frames[self.backbone[self.domain[frames]] == self.backbone[domain_index]]

    def get_held_out_frames(self, domain_index: int) -> Tensor:
        """Return a data set's validation frames, or its training frames if it has none."""
        frames = self.filter_by_domain(self.validation, domain_index)
        return frames if len(frames) else self.filter_by_domain(self.training, domain_index)

    def get_views(self, frames: Tensor) -> Tensor:
        """Return the rows of the views of `frames`."""
        return self.view_rows[torch.isin(self.parent[self.view_rows], frames)]

    def gather_features(self, names: Iterable[str], frames: Tensor) -> Tensor:
        """Return the named features of `frames`, concatenated to (B, D)."""
        parts = [self.features[name].index_select(0, frames) for name in names]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def get_first_captions(self, frames: Tensor) -> Tensor:
        """Return the (B, Dt) embeddings of the captions that are used at test time."""
        return self.embeddings[self.caption_rows[self.caption_offsets[self.parent[frames]]]].float()

    def get_sketch_planes(self, frames: Tensor) -> tuple[Tensor, ...]:
        """Return Y, metres and weight, each (B, cells)."""
        return tuple(plane.index_select(0, frames) for plane in self.sketch_planes)


def subsample_indices(frames: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` elements of `frames`, with a constant stride."""
    return frames[:: -(-len(frames) // max_count)] if len(frames) > max_count else frames
