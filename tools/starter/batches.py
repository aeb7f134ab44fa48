"""Random training batches for the decoder, from real and rendered frames held on one device."""

import multiprocessing
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .augmentation import distort_colours, sample_crops
from .frames import list_frames, load_frame
from .synthetic import render_frame

INPUT_SIZES = {(266, 350): 0.52, (350, 266): 0.16, (266, 476): 0.16, (476, 266): 0.1, (266, 882): 0.06}
"""Height and width of a batch, with its probability."""
DATASET_WEIGHTS = {"nyu": 0.54, "streets": 0.06, "cameras": 0.18, "rendered": 0.22}
GRADIENT_WEIGHTS = {"nyu": 0.3, "streets": 0.2, "cameras": 0.4, "rendered": 1.5}
"""Sensor depth is blurred and misaligned at edges, so the rendered frames weigh most in the gradient term."""
WIDE_BATCH_STREET_FACTOR = 30

_texture_photos: list[np.ndarray] = []
"""Inherited by the forked rendering processes."""


def _render_textured_frame(seed: int) -> tuple[np.ndarray, np.ndarray]:
    return render_frame(seed, _texture_photos)


class DecoderData:
    """The training frames, with `rendered_count` rendered ones, and the validation frames."""

    def __init__(self, data_directory: Path, rendered_count: int, device: torch.device) -> None:
        files = sorted(list_frames(data_directory), key=lambda frame: frame.is_validation)
        training_count = sum(not frame.is_validation for frame in files)
        with multiprocessing.get_context("fork").Pool() as pool:
            arrays = pool.map(load_frame, files)
        _texture_photos[:] = [pixels for pixels, _ in arrays[:training_count]]
        with multiprocessing.get_context("fork").Pool() as pool:
            arrays += pool.map(_render_textured_frame, range(rendered_count), 4)
        frames = [(torch.from_numpy(x).to(device).permute(2, 0, 1), torch.from_numpy(d).to(device)) for x, d in arrays]
        self.validation_frames = [(files[i].source, *frames[i]) for i in range(training_count, len(files))]
        """The source, uint8 RGB (3, H, W) and depth (H, W) of each."""
        del frames[training_count : len(files)], files[training_count:]
        self._frames, self._rng = frames, np.random.default_rng(0)
        self._datasets = np.array([frame.dataset for frame in files] + ["rendered"] * rendered_count)

        # Within a data set, a source weighs the square root of its frame count.
        frame_counts = Counter(frame.source for frame in files)
        self._weights = np.array([frame_counts[frame.source] ** -0.5 for frame in files] + [1.0] * rendered_count)
        for dataset, weight in DATASET_WEIGHTS.items():
            self._weights[self._datasets == dataset] *= weight / self._weights[self._datasets == dataset].sum()

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return images (B, 3, h, w), depth (B, h, w) and gradient weights (B, 1, 1). B is smaller for large images."""
        size = list(INPUT_SIZES)[self._rng.choice(len(INPUT_SIZES), p=list(INPUT_SIZES.values()))]
        is_preferred = (self._datasets == "streets") & (size[1] > 2 * size[0])
        weights = self._weights * np.where(is_preferred, WIDE_BATCH_STREET_FACTOR, 1)
        indices = self._rng.choice(len(weights), max(batch_size * 350 // max(size), 1), p=weights / weights.sum())
        images, depth = sample_crops(self._rng, [self._frames[i] for i in indices], size)
        gradient_weight = torch.tensor([GRADIENT_WEIGHTS[dataset] for dataset in self._datasets[indices]])
        return distort_colours(images), depth, gradient_weight.to(depth.device, non_blocking=True).view(-1, 1, 1)
