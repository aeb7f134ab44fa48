"""A cached split as a `torch.utils.data.Dataset`."""

import copy
import logging
import math
import os
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..calibration.recipes import Recipe
from ..errors import DepthcalError
from ..kernels import Pixels
from ..store import Cache, Entry
from ..utils.device import select_device
from .dataset import TrainingDataset
from .examples import Examples, InMemoryPixelLoader, PixelLoader
from .split_selection import Splits, matches_model_name, select_splits

log = logging.getLogger(__name__)

DEFAULT_FEATURES = ("pyramid", "fusion", "hidden", "level", "trim", "aspect")
PIXEL_KEYS = ("y", "depth", "weight")


def load_dataset(
    name: str,
    split: str = "train",
    cache: str | os.PathLike[str] = "cache",
    *,
    features: Sequence[str] = DEFAULT_FEATURES,
    pixels: str = "sketch",
    backbone: str | None = None,
    text_encoder: str | None = None,
) -> "CacheDataset":
    """Load a cached split. Frames with no valid pixel are left out.

    Args:
        features: the names of the per-image features to load.
        pixels: "sketch" for 1,024 weighted cells per image, or "exact" for every valid pixel.
        backbone, text_encoder: select among the cache's frozen models, by name or fingerprint. By default the newest.
    """
    if pixels not in ("sketch", "exact"):
        raise DepthcalError(f"pixels must be one of sketch, exact; got {pixels!r}.")
    recipe_fields: dict[str, Any] = {"features": features, "depth_loss": pixels}
    recipe, opened = Recipe(**recipe_fields), Cache(cache)
    backbones, text_encoders = [backbone] if backbone else [], [text_encoder] if text_encoder else []
    if split == "train":
        (splits,) = select_splits(opened, [name], backbones, text_encoder)
    else:
        entries = [
            entry
            for entry in opened.list_entries()
            if (entry.dataset, entry.split) == (name, split)
            and matches_model_name(entry.backbone, backbones)
            and matches_model_name(entry.text, text_encoders)
        ]
        if not entries:
            command = shlex.join(["depthcal", "extract", "--dataset", name, "--split", split, "--cache", opened.url])
            models = " for these frozen models" if backbone or text_encoder else ""
            raise DepthcalError(f"The cache has no {split} split of {name}{models}. Make one with `{command}`.")
        newest = max(entries, key=lambda entry: entry.written)
        if len(entries) > 1:
            log.info("Using %s with %s. To choose, give backbone and text_encoder.", newest.backbone, newest.text)
        splits = Splits(opened.open(newest), None)
    return CacheDataset(opened.url, TrainingDataset([splits], [recipe], "cpu"), recipe)


class CacheDataset(Dataset[dict[str, Any]]):
    """Frames of one cached split. Every item has the same shapes, so the default collate function batches them.

    An item is a dict of float32 tensors, except for `index`:
        index: int64, the frame's position in the cached split.
        features: a dict of (D,) vectors.
        text: (Dt,) embedding of a caption: a random one for training frames, and otherwise the first.
        focal: the focal length in short sides of the frame, NaN if unknown.
        oracle: (2,) the unclamped (alpha, beta) of Eq. 9.
        y, depth, weight: (P,) raw relative inverse depth, ground truth in metres, and weights that sum to 1.
            Padding has weight 0 and depth 0.
    """

    def __init__(self, cache_url: str, source: TrainingDataset, recipe: Recipe) -> None:
        self.source, examples = source, source.examples
        train, validation = source.sets[0]
        self.entry = train.entry
        """The data set, split and frozen models."""
        self.feature_names = recipe.features
        self._cache_url, self._recipe = cache_url, recipe
        self._entries: list[Entry] = [split.entry for split in source.splits]
        self._examples = examples
        self._has_validation_split = validation is not None
        usable = torch.cat([examples.training, examples.validation]).sort().values
        self.frame_indices = usable[usable < len(train)]
        """Each item's row in `source.examples`."""
        self._first_row, self._samples_captions = 0, self.entry.split == "train"
        self._training_frame_count = len(train)
        self._max_pixel_count = max(int(split.valid_pixels.max()) for split in source.splits)

    def __len__(self) -> int:
        return len(self.frame_indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return several items at once. `DataLoader` calls this, which saves most of the per-item overhead."""
        frames = self.frame_indices[torch.as_tensor(indices)]
        batch = self._gather_inputs(self._examples, frames, None)
        planes = zip(*self._read_planes(frames), strict=True)
        features = zip(*batch.pop("features").values(), strict=True)
        return [
            dict(zip((*batch, *PIXEL_KEYS), (*values, *plane), strict=True), features=self._name_features(vectors))
            for *values, plane, vectors in zip(*batch.values(), planes, features, strict=True)
        ]

    def _name_features(self, vectors: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.feature_names, vectors, strict=True))

    def __getstate__(self) -> dict[str, Any]:
        """A worker process receives the tensors through shared memory, and reopens the cache if it reads maps."""
        return {name: value for name, value in vars(self).items() if name != "source"}

    def __copy__(self) -> "CacheDataset":
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    @cached_property
    def source(self) -> TrainingDataset:
        """The split together with its validation frames."""
        train, *validation = map(Cache(self._cache_url).open, self._entries)
        return TrainingDataset([Splits(train, next(iter(validation), None))], [self._recipe], "cpu")

    def get_features(self, name: str) -> Tensor:
        """Return one feature of every item, (N, D), for example to compute normalization statistics."""
        if name not in self.feature_names:
            raise DepthcalError(f"The feature {name!r} is not loaded. Add it to load_dataset(features=...).")
        return self._examples.features[name][self.frame_indices]

    def split_validation(self) -> tuple["CacheDataset", "CacheDataset"]:
        """Return the (training, validation) frames that `train-heads` would use for this training split."""
        if self.entry.split != "train":
            raise DepthcalError(f"split_validation needs a train split; this is the {self.entry.split} split.")
        training, validation = copy.copy(self), copy.copy(self)
        training.frame_indices, validation.frame_indices = self._examples.training, self._examples.validation
        validation._samples_captions = False
        validation._first_row = self._training_frame_count if self._has_validation_split else 0
        return training, validation

    def create_loader(
        self, batch_size: int = 32, shuffle: bool = True, seed: int = 0, device: str = "cpu"
    ) -> "BatchLoader":
        """Return an in-process loader that is faster than `DataLoader`, and keeps the data on `device`."""
        if not isinstance(batch_size, int) or batch_size < 1:
            raise DepthcalError(f"batch_size must be an integer, 1 or more; got {batch_size!r}.")
        return BatchLoader(self, batch_size, shuffle, seed, select_device(device))

    def _gather_inputs(self, examples: Examples, frames: Tensor, generator: torch.Generator | None) -> dict[str, Any]:
        """Return a batch without its pixels."""
        caption = examples.caption_offsets[frames]
        if self._samples_captions:
            draws = torch.randint(1 << 62, frames.shape, generator=generator).to(frames.device)
            caption = caption + draws % (examples.caption_offsets[frames + 1] - caption)
        return {
            "index": frames - self._first_row,
            "features": {name: examples.features[name].index_select(0, frames) for name in self.feature_names},
            "text": examples.embeddings.index_select(0, examples.caption_rows[caption]).float(),
            "focal": examples.focal[frames],
            "oracle": examples.oracle.index_select(0, frames).float(),
        }

    def _read_planes(self, frames: Tensor) -> tuple[Tensor, ...]:
        """Return y, depth and weight, each (B, P), on the CPU."""
        if self._recipe.depth_loss == "sketch":
            return self._examples.get_sketch_planes(frames)
        planes = torch.zeros(3, len(frames), self._max_pixel_count)
        for row, frame in enumerate(frames.tolist()):
            y, depth, per_metre = self.source.maps.read_pixels(frame)
            y_plane, depth_plane, weight_plane = planes[:, row, : len(y)]
            y_plane.copy_(torch.tensor(y))
            depth_plane.copy_(torch.tensor(depth)).div_(per_metre)
            weight_plane.fill_(1 / len(y))
        return planes.unbind()


class BatchLoader:
    """Yields the batches that a `DataLoader` would, gathered directly from tensors on `device`.

    A batch also has "pixels", which lets `losses.compute_depth_loss` read the stored pixels without copying them.
    """

    def __init__(self, dataset: CacheDataset, batch_size: int, shuffle: bool, seed: int, device: torch.device) -> None:
        self.dataset, self.batch_size, self._shuffle = dataset, batch_size, shuffle
        self._generator = torch.Generator().manual_seed(seed)
        self._examples, self._frames = dataset._examples.to(device), dataset.frame_indices.to(device)
        self._pixel_loader: PixelLoader = InMemoryPixelLoader(self._examples.sketches)
        if dataset._recipe.depth_loss == "exact":
            self._pixel_loader = dataset.source.maps.create_loader(self._frames)

    def __len__(self) -> int:
        return math.ceil(len(self._frames) / self.batch_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        frames = self._frames
        if self._shuffle:
            frames = frames[torch.randperm(len(frames), generator=self._generator).to(frames.device)]
        batches = frames.split(self.batch_size) if len(frames) else ()
        for batch, pixels in zip(batches, self._pixel_loader.iterate_batches(batches), strict=True):
            yield _LazyBatch(self, batch, self.dataset._gather_inputs(self._examples, batch, self._generator), pixels)

    def read_planes(self, frames: Tensor) -> Sequence[Tensor]:
        """Return y, depth and weight of `frames`, each (B, P), on the loader's device."""
        if self.dataset._recipe.depth_loss == "sketch":
            return self._examples.get_sketch_planes(frames)
        return [plane.to(frames.device) for plane in self.dataset._read_planes(frames)]


class _LazyBatch(dict[str, Any]):
    """Gathers y, depth and weight on first access, because the fused depth loss does not need them."""

    def __init__(self, loader: BatchLoader, frames: Tensor, inputs: dict[str, Any], pixels: tuple[Pixels, Tensor]):
        super().__init__(inputs, pixels=pixels)
        self._loader, self._frames = loader, frames

    def __missing__(self, key: str) -> Tensor:
        if key not in PIXEL_KEYS:
            raise KeyError(key)
        self.update(zip(PIXEL_KEYS, self._loader.read_planes(self._frames), strict=True))
        return self[key]
