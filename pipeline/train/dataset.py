"""Cached splits, loaded once for any number of training runs."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..calibration.domains import NOVELTY_FEATURE, Domains
from ..calibration.model import Calibrator, Shape, list_feature_names
from ..calibration.recipes import Recipe
from ..calibration.sketch import SKETCH_CELLS
from ..calibration.support import PROTOTYPE_COUNT
from ..data.groups import hold_out_groups
from ..data.protocols import get_training_protocol
from ..errors import DepthcalError
from ..heads import Heads, History, TrainingSet, compute_image_keys
from ..store import Cache
from ..utils.device import select_device
from ..utils.hashing import hash_bytes, serialize_json
from ..utils.progress import Progress, ignore_progress
from .examples import Examples, InMemoryPixelLoader, PixelLoader, subsample_indices
from .intervals import HeldOutSample
from .maps import MapReader
from .split_selection import Splits
from .statistics import MAX_SAMPLE_FRAMES, compute_domain_statistics, fit_global, fit_image_statistics

log = logging.getLogger(__name__)

VALIDATION_FRACTION, MAX_HELD_OUT_FRAMES = 0.1, 1000
"""Without a `val` split, this fraction of the training frames is held out, up to about this many."""
MIN_REFIT_FRACTION = 0.04
"""A recipe refits only if more than this fraction of a training split was held out."""


class TrainingDataset:
    """Frames are indexed in the order: each data set's training split, then its validation split.

    Their views follow, if any of the recipes trains on views.
    """

    def __init__(
        self,
        sets: Sequence[Splits],
        recipes: Sequence[Recipe],
        device: str | None = None,
        progress: Progress = ignore_progress,
    ) -> None:
        """Data is loaded lazily, and only the features that `recipes` read."""
        self.sets, self.device, self._progress = sets, select_device(device), progress
        self.splits = [split for pair in sets for split in pair if split is not None]
        self._feature_names = sorted({name for recipe in recipes for name in list_feature_names(recipe)})
        uses_views = any(recipe.views for recipe in recipes)
        self._views = [Cache.open_views(split) if uses_views else None for split in self.splits]
        self._sources = [*self.splits, *filter(None, self._views)]
        self.digest = hash_bytes(serialize_json([[split.entry.directory, split.digest] for split in self._sources]))
        self.maps = MapReader(self._sources)
        self._statistics: dict[Recipe, Domains] = {}
        self._held_out_samples: dict[Recipe, HeldOutSample] = {}

    @cached_property
    def examples(self) -> Examples:
        sources = self._sources
        starts = np.cumsum([0, *map(len, sources)])
        sketches = np.empty((3, starts[-1], SKETCH_CELLS), np.float32)
        for source, start in zip(sources, starts, strict=False):
            source.read_sketches(sketches[:, start : start + len(source)])
        frame_count = starts[len(self.splits)]
        view_parents = [
            start + views.parent_indices for start, views in zip(starts, self._views, strict=False) if views
        ]
        parent = np.concatenate([np.arange(frame_count), *view_parents])
        view_rows = np.flatnonzero(np.concatenate([source.valid_pixels for source in sources]))
        view_rows = view_rows[view_rows >= frame_count]
        training, validation = np.concatenate([_assign_frames(pair) for pair in self.sets], 1)
        backbones = [pair.train.entry.backbone.fingerprint for pair in self.sets]
        domain = np.repeat(np.arange(len(self.sets)), [sum(len(split or ()) for split in pair) for pair in self.sets])
        group_names = (group for split in self.splits for group in split.groups)
        indices: dict[tuple[int, str], int] = {}
        group = np.array(
            [indices.setdefault(key, len(indices)) for key in zip(domain.tolist(), group_names, strict=True)]
        )
        arrays = self._read_captions() | {
            "sketch_planes": sketches,
            "oracle": np.concatenate([source.oracle for source in sources]),
            "focal": np.concatenate([source.relative_focals for source in sources]),
            "domain": domain[parent],
            "backbone": np.array([backbones.index(fingerprint) for fingerprint in backbones]),
            "training": np.flatnonzero(training),
            "validation": np.flatnonzero(validation),
            "group": group[parent],
            "parent": parent,
            "view_rows": view_rows,
            "view_offsets": parent[view_rows].searchsorted(np.arange(frame_count + 1)),
        }
        return Examples(
            features={name: self._read_features(name) for name in self._feature_names},
            max_depth=tuple(get_training_protocol(pair.train.entry.dataset).max_depth for pair in self.sets),
            cross_fit_domains=tuple(k for k, pair in enumerate(self.sets) if pair.val is None),
            **{name: self._to_tensor(array) for name, array in arrays.items()},
        )

    def _read_captions(self) -> dict[str, np.ndarray]:
        """Return the `Examples` fields that describe the frames' captions."""
        caption_counts, widths = zip(*(split.embedding_shape for split in self.splits), strict=True)
        embeddings = np.empty((sum(caption_counts) + 1, widths[0]), np.float16)
        rows, counts, first_row = [], [np.zeros(1, np.int64)], 0
        for split, caption_count in zip(self.splits, caption_counts, strict=True):
            split.read_embeddings(embeddings[first_row : first_row + caption_count])
            split_rows, offsets = split.get_caption_rows()
            rows.append(split_rows + first_row)
            counts.append(np.diff(offsets))
            first_row += caption_count
        caption_rows = np.concatenate(rows)
        sample = subsample_indices(torch.from_numpy(caption_rows), MAX_SAMPLE_FRAMES).numpy()
        # The mean alone would be standardized to zero, which gives the language head a much narrower envelope.
        embeddings[-1] = embeddings[sample].mean(0, np.float32) + embeddings[sample].std(0, np.float32)
        return {
            "embeddings": embeddings,
            "caption_rows": caption_rows,
            "caption_offsets": np.concatenate(counts).cumsum(),
        }

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _read_features(self, name: str) -> Tensor:
        parts = [split.read_features(name) for split in self._sources]
        if len({part.shape[1] for part in parts}) > 1:
            used = "; ".join(f"{pair.train.entry.dataset}: {pair.train.entry.backbone}" for pair in self.sets)
            raise DepthcalError(
                f"These backbones have features of different widths ({used}). Extract with one --backbone, "
                "or choose among the data sets with --dataset."
            )
        return self._to_tensor(np.concatenate(parts))

    @cached_property
    def refit_examples(self) -> Examples | None:
        """The examples with no frames held out of the training splits, or None if that would add few."""
        examples = self.examples
        held_out = [
            examples.filter_by_domain(examples.validation, k) for k, pair in enumerate(self.sets) if pair.val is None
        ]
        sizes = [len(pair.train) for pair in self.sets if pair.val is None]
        if not any(len(frames) > MIN_REFIT_FRACTION * size for frames, size in zip(held_out, sizes, strict=True)):
            return None
        return replace(examples, training=torch.cat([examples.training, *held_out]), validation=examples.validation[:0])

    def get_domains(self, recipe: Recipe) -> Domains:
        """Return the statistics of the training images of `recipe`. Callers must not modify them."""
        if (key := _get_sampling_recipe(recipe)) not in self._statistics:
            self._statistics[key] = compute_domain_statistics(self.examples, PROTOTYPE_COUNT)
            fit_image_statistics(self._statistics[key], self.examples, key)
        return self._statistics[key]

    def get_held_out_sample(self, recipe: Recipe) -> HeldOutSample:
        """Return the images on which the intervals of heads with `recipe` are fitted."""
        if (key := _get_sampling_recipe(recipe)) not in self._held_out_samples:
            self._held_out_samples[key] = HeldOutSample(self.examples, self.get_domains(key), key, self.maps)
        return self._held_out_samples[key]

    def get_pixel_loader(self, recipe: Recipe) -> PixelLoader:
        return self._full_map_loader if recipe.depth_loss == "exact" else InMemoryPixelLoader(self.examples.sketches)

    @cached_property
    def _full_map_loader(self) -> PixelLoader:
        frames = (self.refit_examples or self.examples).training
        return self.maps.create_loader(torch.cat([frames, self.examples.get_views(frames)]), self._progress)

    def create_heads(self, model: Calibrator, recipe_name: str, seed: int, history: History) -> Heads:
        """Return `model` with the record of this training data."""
        return Heads(
            model=model,
            recipe_name=recipe_name,
            seed=seed,
            text=self.splits[0].entry.text,
            training_sets=self.training_sets,
            history=history,
            created=time.time(),
            probe=self.splits[0].probe,
            seen=self.image_keys,
        )

    @cached_property
    def image_keys(self) -> np.ndarray:
        return np.unique(compute_image_keys([value for split in self.splits for value in split.image_hashes]))

    @cached_property
    def training_sets(self) -> list[TrainingSet]:
        examples, records = self.examples, []
        for k, (train, val) in enumerate(self.sets):
            frames, protocol = (
                examples.filter_by_domain(examples.training, k),
                get_training_protocol(train.entry.dataset),
            )
            same_backbone = examples.filter_by_backbone(examples.training, k)
            global_fit = fit_global(examples, frames)
            record = TrainingSet(
                dataset=train.entry.dataset,
                backbone=train.entry.backbone,
                digest=hash_bytes(serialize_json([train.digest, val and val.digest])),
                standard=train.standard,
                frames=len(frames),
                validation_frames=len(examples.filter_by_domain(examples.validation, k)),
                depth_range=(protocol.min_depth, protocol.max_depth),
                global_fit=global_fit,
                joint_fit=global_fit if len(same_backbone) == len(frames) else fit_global(examples, same_backbone),
            )
            records.append(record)
        return records


def compute_shape(examples: Examples, recipe: Recipe) -> Shape:
    """Return the tensor sizes of heads with `recipe` on `examples`."""
    return Shape(
        feature_width=sum(examples.features[name].shape[1] for name in recipe.features),
        text_width=examples.embeddings.shape[1],
        embedding_width=examples.features[NOVELTY_FEATURE].shape[1],
        domain_count=len(examples.backbone),
        prototype_count=PROTOTYPE_COUNT,
    )


def _get_sampling_recipe(recipe: Recipe) -> Recipe:
    """Return a recipe with only those fields of `recipe` that the statistics and the held-out sample depend on."""
    return Recipe(
        focal=recipe.has_camera_model,
        focal_exponent=float(recipe.has_camera_model),
        views=float(recipe.views > 0),
        balance=recipe.balance,
        cross_fit=recipe.cross_fit,
        members=recipe.members if recipe.cross_fit else 1,
    )


def _assign_frames(pair: Splits) -> np.ndarray:
    """Return bool (2, frames): the masks of a data set's training frames and of its validation frames."""
    train, val = pair
    name, usable = train.entry.dataset, train.valid_pixels > 0
    if not usable.any():
        raise DepthcalError(
            f"No {train.entry.split} frame of {name} has a valid pixel. Check its depth files and --depth-scale."
        )
    is_training_split = train.entry.split == "train"  # `load_dataset` also loads other splits, whole
    is_held_out = np.zeros(len(train), bool)
    if val is None and is_training_split:
        groups = [group for group, keep in zip(train.groups, usable, strict=True) if keep]
        is_held_out[usable] = hold_out_groups(groups, min(VALIDATION_FRACTION, MAX_HELD_OUT_FRAMES / len(train)))
    elif val is not None:
        repeated = np.isin(val.image_hashes, train.image_hashes)
        if repeated.any():
            log.warning("%d validation images of %s are also training images, and are not used.", repeated.sum(), name)
        is_held_out = np.arange(len(train) + len(val)) >= len(train)
        usable = np.concatenate([usable, (val.valid_pixels > 0) & ~repeated])
    if empty := sum(int((split.valid_pixels == 0).sum()) for split in pair if split is not None):
        log.warning("%d frames of %s have no valid pixel, and are skipped.", empty, name)
    if is_training_split and not (usable & is_held_out).any():
        log.warning("%s has too few frames to hold any out, so its intervals are not calibrated.", name)
    return np.stack([usable & ~is_held_out, usable & is_held_out])
