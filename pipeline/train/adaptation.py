"""`train-heads --init`: adapt existing heads to the cached frames of another camera."""

import copy
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..calibration.adaptation import Adaptation, fit_image_corrections
from ..calibration.domains import NOVELTY_FEATURE
from ..calibration.model import Calibrator
from ..errors import DepthcalError
from ..heads import Heads
from ..kernels import compute_half_width, metric_depth
from ..store import Cache
from ..store.index import format_model_options
from .dataset import TrainingDataset
from .examples import Examples, subsample_indices
from .maps import MapReader
from .split_selection import Splits, select_splits
from .statistics import compute_domain_statistics

MAX_FRAMES, PIXEL_COUNT = 1536, 512
"""The regression is fitted on at most this many frames, at a constant stride, and on this many pixels of each."""


def select_compatible_splits(cache: Cache, heads: Heads, datasets: Sequence[str]) -> list[Splits]:
    """Return the splits of `datasets`, by default of all, that were extracted with the frozen models of `heads`."""
    entries = [entry for entry in cache.list_entries() if entry.split == "train"]
    compatible = {entry.dataset for entry in entries if not heads.find_mismatch(entry.backbone, entry.text)}
    for entry in entries:
        if entry.dataset not in compatible and (entry.dataset in datasets or not (datasets or compatible)):
            options = shlex.join(format_model_options(heads.get_backbone(entry.dataset), heads.text))
            raise DepthcalError(
                f"The heads {heads.name} were trained with {heads.find_mismatch(entry.backbone, entry.text)}, which "
                f"{entry.dataset} was extracted with. Run its `depthcal extract` command again with `{options}`."
            )
    fingerprints = [training_set.backbone.fingerprint for training_set in heads.training_sets]
    return select_splits(cache, datasets, fingerprints, heads.text.fingerprint)


def adapt_heads(initial: Heads, dataset: TrainingDataset, seed: int = 0) -> Heads:
    """Return unsaved heads: `initial`, adapted to every frame of the training splits of `dataset`."""
    examples = dataset.examples.to(torch.device("cpu"))
    held_out = [examples.filter_by_domain(examples.validation, k) for k in examples.cross_fit_domains]
    frames = torch.cat([examples.training, *held_out]).sort().values
    examples = replace(
        examples, training=frames, validation=examples.validation[~torch.isin(examples.validation, frames)]
    )
    backbone_indices = [initial.get_backbone_index(pair.train.entry.backbone) for pair in dataset.sets]
    new_sets = [
        replace(
            training_set,
            frames=len(examples.filter_by_domain(frames, k)),
            validation_frames=len(examples.filter_by_domain(examples.validation, k)),
        )
        for k, training_set in enumerate(dataset.training_sets)
    ]
    return replace(
        initial,
        model=adapt_model(initial.model, examples, dataset.maps, backbone_indices),
        recipe_name="adapted",
        seed=seed,
        training_sets=[*initial.training_sets, *new_sets],
        history=[],
        created=time.time(),
        seen=np.union1d(initial.seen, dataset.image_keys),
        name="unsaved heads",
        sweep=[],
        adapted_from=[*initial.adapted_from, {"heads": initial.name, "created": initial.created}],
    )


@torch.no_grad()
def adapt_model(
    initial: Calibrator, examples: Examples, maps: MapReader, backbone_indices: Sequence[int]
) -> Calibrator:
    """Return a copy of `initial` with one more `Adaptation`, and with the domains of `examples` appended."""
    model = copy.deepcopy(initial)
    model.domains.append_domains(compute_domain_statistics(examples), torch.tensor(backbone_indices))
    frames = subsample_indices(examples.training, MAX_FRAMES)
    parameters, half_width = torch.empty(len(frames), 2), torch.empty(len(frames))
    for k, backbone_index in enumerate(backbone_indices):
        rows = frames[is_selected := examples.domain[frames] == k]
        features = {name: x[rows] for name, x in examples.features.items()}
        output = model(features, examples.get_first_captions(rows), examples.focal[rows], backbone_index)
        parameters[is_selected] = torch.stack([output.alpha, output.beta], 1)
        depth = metric_depth(features["level"][:, 0], output.alpha, output.beta)
        half_width[is_selected] = compute_half_width(depth, output.spread)

    y, depth = maps.sample_pixels(frames.tolist(), PIXEL_COUNT)
    corrections, errors = fit_image_corrections(parameters, examples.features["level"][frames, 0], y, depth)
    adaptation = Adaptation(model.shape.embedding_width)
    mean, gain = initial.domains.get_pooled_statistics()
    adaptation.mean.copy_(mean)
    adaptation.gain.copy_(gain)
    adaptation.fit_posterior(examples.features[NOVELTY_FEATURE][frames], corrections, errors, half_width)
    model.adaptations.append(adaptation)
    model.shape = replace(model.shape, domain_count=len(model.domains.mean), adaptation_count=len(model.adaptations))
    return model
