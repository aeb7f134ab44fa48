"""Score any number of heads on a cached split, reading each map once."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..calibration.model import Calibration, list_feature_names
from ..calibration.oracle import fit_median, fit_oracle
from ..data import get_output_name
from ..data.protocols import Box, EvaluationProtocol
from ..errors import DepthcalError
from ..heads import Heads, compute_image_keys
from ..kernels import Pixels, depth_metrics, metric_depth
from ..store import CachedSplit
from ..utils.concurrency import open_task_pool
from ..utils.device import select_device
from ..utils.io import write_atomically
from ..utils.progress import Progress, ignore_progress
from .result import FIELDS, USES_GROUND_TRUTH, EvaluationResult

log = logging.getLogger(__name__)

BASELINES = ("global", *USES_GROUND_TRUTH)
FRAMES_PER_TASK = {"cpu": 4, "cuda": 16}
"""By device type. A frame takes about a millisecond, so one task for each would be dominated by dispatch overhead."""
CALIBRATION = np.dtype([("alpha", "f4"), ("beta", "f4"), ("novelty", "f4"), ("spread", "f4", 3)])
"""One method's output on one frame. Baselines have NaN `novelty` and `spread`."""


class _ModelInputs(NamedTuple):
    features: dict[str, Tensor]
    text: Tensor
    focal: Tensor


def predict_calibrations(heads: Sequence[Heads], split: CachedSplit, every_caption: bool = False) -> list[Calibration]:
    """Run each of `heads` on every frame with its test caption, or on every (frame, caption) if `every_caption`."""
    inputs = _read_inputs(heads, split, every_caption)
    return [_run_heads(one, split, inputs) for one in heads]


def score_split(
    heads: Mapping[str, Heads],
    split: CachedSplit,
    protocol: EvaluationProtocol,
    save_depth: Path | None = None,
    progress: Progress = ignore_progress,
    device: str | torch.device | None = None,
) -> EvaluationResult:
    """Score the named `heads` and the baselines "global", "median" and "oracle" on `split`.

    "global" is the one of `Heads.compute_baselines` with the lowest AbsRel on `split`.

    Args:
        heads: Method name -> heads. The first heads provide the "global" baseline and the saved depth.
        split: The test frames.
        protocol: Selects the valid pixels and clamps the predictions.
        save_depth: Output directory for float32 depth maps in metres, or None.
        progress: Called for each frame.
        device: Where the metrics of every method are computed; by default CUDA if it is available. The calibrations
            are always computed on the CPU, so they are identical across devices.
    """
    entry, first_heads, device = split.entry, next(iter(heads.values())), select_device(device)
    for one in heads.values():
        one.check_models(entry.backbone, entry.text, entry.dataset)
    methods, label = [*heads, *BASELINES], f"Score {entry.dataset}"
    constant_count = first_heads.compute_baselines(torch.ones(1), entry.dataset, entry.backbone).shape[1]
    table = np.full((len(methods) - 1 + constant_count, len(split), len(FIELDS)), np.nan)
    images: list[str] = []
    groups: list[str] = []
    for part in split.iterate_parts():
        check_no_leakage(list(heads.values()), part)
        for i, rows in _score_part(list(heads.values()), part, protocol, save_depth, device):
            table[:, len(images) + i] = rows
            progress(label, len(images) + i + 1, len(split))
        images += part.images
        groups += map(sys.intern, part.groups)
    progress(label, len(split), len(split))

    pixel_counts = table[0, :, FIELDS.index("valid_pixels")]  # NaN where the protocol excludes the frame
    frames, empty = np.flatnonzero(pixel_counts > 0), [images[i] for i in np.flatnonzero(pixel_counts == 0)]
    if not len(frames):
        raise DepthcalError(f"No frame of {entry.dataset} has a valid pixel under the protocol {protocol.name}.")
    if empty:
        log.warning(
            "%d frames of %s have no valid pixel and no score, such as %s.", len(empty), entry.dataset, empty[0]
        )
    if len(frames) < len(split):
        table, images = table[:, frames], [images[i] for i in frames]
    constants = table[len(heads) : len(heads) + constant_count]
    best_constant = constants[constants[:, :, FIELDS.index("abs_rel")].mean(1).argmin()]
    tables = [*table[: len(heads)], best_constant, *table[-len(USES_GROUND_TRUTH) :]]
    return EvaluationResult(
        dataset=entry.dataset,
        protocol=protocol.name,
        standard=False if split.limited or np.isnan(pixel_counts).any() else split.standard,
        zero_shot=first_heads.is_zero_shot(entry.dataset),
        heads=first_heads.name,
        images=images,
        frames=frames,
        tables=dict(zip(methods, tables, strict=True)),
        empty=empty,
        image_groups=[groups[i] for i in frames],
    )


def _read_inputs(heads: Sequence[Heads], split: CachedSplit, every_caption: bool = False) -> _ModelInputs:
    rows, offsets = split.get_caption_rows()
    frames = np.repeat(np.arange(len(split)), np.diff(offsets)) if every_caption else np.arange(len(split))
    names = {name for one in heads for name in list_feature_names(one.model.recipe)}
    return _ModelInputs(
        features={name: torch.from_numpy(split.read_features(name)[frames]) for name in names},
        text=torch.from_numpy(split.read_embeddings()[rows if every_caption else rows[offsets[:-1]]]).float(),
        focal=torch.from_numpy(split.relative_focals[frames]),
    )


@torch.no_grad()
def _run_heads(heads: Heads, split: CachedSplit, inputs: _ModelInputs) -> Calibration:
    return heads.model(inputs.features, inputs.text, inputs.focal, heads.get_backbone_index(split.entry.backbone))


def check_no_leakage(heads: Sequence[Heads], part: CachedSplit) -> None:
    """Raise `DepthcalError` if any of `heads` was trained or validated on an image of `part`."""
    keys = compute_image_keys(part.image_hashes)
    for one in heads:
        if len(leaked := np.flatnonzero(np.isin(keys, one.seen))):
            raise DepthcalError(
                f"The heads {one.name} were trained or validated on test images of {part.entry.dataset}, such as "
                f"{part.images[leaked[0]]}. Keep each image in one split, and run `depthcal extract` again."
            )


@torch.no_grad()
def _predict_methods(heads: Sequence[Heads], part: CachedSplit) -> np.ndarray:
    """Return (frames, methods) `CALIBRATION` records, with each constant baseline as a method.

    Those of `USES_GROUND_TRUTH` are NaN.
    """
    inputs, entry = _read_inputs(heads, part), part.entry
    constants = heads[0].compute_baselines(inputs.focal, entry.dataset, entry.backbone).numpy()
    columns = slice(len(heads), len(heads) + constants.shape[1])
    calibrations = np.full((len(part), columns.stop + len(USES_GROUND_TRUTH)), np.nan, CALIBRATION)
    for method, one in enumerate(heads):
        calibration = _run_heads(one, part, inputs)
        for name in CALIBRATION.names or ():
            calibrations[name][:, method] = getattr(calibration, name).numpy()
    calibrations["alpha"][:, columns], calibrations["beta"][:, columns] = np.moveaxis(constants, 2, 0)
    return calibrations


def _score_part(
    heads: Sequence[Heads],
    part: CachedSplit,
    protocol: EvaluationProtocol,
    save_depth: Path | None,
    device: torch.device,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and the (methods, `FIELDS`) scores of each frame that `protocol` includes."""
    calibrations = _predict_methods(heads, part)
    sizes, windows = part.sizes.tolist(), part.windows.tolist()

    def read_frame(i: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the frame's pixels under `protocol`, and fit the baselines that use ground truth."""
        (y, depth), window, row = part.read_maps(i), Box(*windows[i]), calibrations[i]
        if save_depth:
            _save_depth(save_depth / get_output_name(part.images[i]), part.read_window_y(i), row[0], sizes[i], window)
        pixels = *protocol.select_pixels(y, depth, sizes[i], window), depth.per_metre
        row["alpha"][-2:], row["beta"][-2:] = zip(fit_median(*pixels), fit_oracle(*pixels), strict=True)
        return pixels

    def score_frames(frames: tuple[int, ...]) -> np.ndarray:
        pixels = Pixels.pack(*zip(*map(read_frame, frames), strict=True)).to(device)
        rows = calibrations[list(frames)].ravel()
        index = torch.arange(len(frames), device=device).repeat_interleave(calibrations.shape[1])
        alpha, beta, spread = (torch.from_numpy(rows[name]).to(device) for name in ("alpha", "beta", "spread"))
        metrics = depth_metrics(pixels, index, alpha, beta, protocol.min_depth, protocol.max_depth, spread)
        table = np.column_stack([metrics.cpu().numpy(), rows["alpha"], rows["beta"], rows["novelty"]])
        return table.reshape(len(frames), -1, len(FIELDS))

    included = [i for i, image in enumerate(part.images) if protocol.includes_image(image)]
    tasks = list(batched(included, FRAMES_PER_TASK[device.type]))
    with open_task_pool(len(tasks)) as pool:
        yield from zip(included, chain.from_iterable(pool.map(score_frames, tasks)), strict=True)


def _save_depth(path: Path, y: np.ndarray, calibration: np.void, size: Sequence[int], window: Box) -> None:
    """Write metric depth of shape `size`, with NaN outside the backbone's `window`."""
    depth = np.full(size, np.nan, np.float32)
    alpha, beta = torch.tensor([calibration["alpha"], calibration["beta"]])
    depth[window.slices] = metric_depth(torch.from_numpy(y), alpha, beta).numpy()
    with write_atomically(path) as temporary_path:
        np.save(temporary_path, depth)
