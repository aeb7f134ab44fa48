"""Turn a user's trained module into `Heads`, which can be saved, evaluated and used for prediction."""

import copy
from dataclasses import replace

import torch
from torch import nn

from ..calibration.model import Calibrator, CustomCalibrator, run_custom_head
from ..calibration.recipes import Recipe
from ..errors import DepthcalError
from ..heads import Heads, History
from .cache_dataset import CacheDataset
from .dataset import compute_shape
from .examples import subsample_indices

PROBE_FRAME_COUNT = 64
"""The number of frames on which a head is tested for dependence on the caption and the focal length."""


@torch.no_grad()
def create_heads(head: nn.Module, training: CacheDataset, history: History | None = None, seed: int = 0) -> Heads:
    """Copy `head` to the CPU, and fit its prediction intervals on the validation frames.

    Args:
        head: `forward(batch)` reads batch["features"], batch["text"] or batch["focal"], and returns (alpha, beta),
            each (B,), for the backbone's raw Y.
        training: the frames that it was trained on: the first result of `CacheDataset.split_validation`.
        history, seed: stored with the heads.
    """
    if isinstance(head, Calibrator):
        raise DepthcalError("`head` is the model of existing heads. Save those with their own `save` method.")
    if training.entry.split != "train":
        raise DepthcalError(f"`training` must be from a train split; got the {training.entry.split} split.")
    dataset, examples = training.source, training.source.examples
    if torch.isin(training.frame_indices, examples.validation).any():
        raise DepthcalError(
            "`training` includes the validation frames, so intervals fitted on them would be too narrow. "
            "Train on, and pass, the first result of `dataset.split_validation()`."
        )
    head = copy.deepcopy(head).cpu().eval()
    frames = subsample_indices(examples.training, PROBE_FRAME_COUNT)
    features = {name: examples.features[name][frames] for name in training.feature_names}
    text, focal = examples.get_first_captions(frames), torch.ones(len(frames))
    output = run_custom_head(head, features, text, focal)
    if not output.isfinite().all():
        raise DepthcalError(f"{type(head).__name__} returns non-finite values on training frames. Check its training.")
    recipe = replace(
        Recipe(),
        features=training.feature_names,
        language=not torch.equal(output, run_custom_head(head, features, torch.zeros_like(text), focal)),
        focal=not torch.equal(output, run_custom_head(head, features, text, 1.7 * focal)),
    )
    if not run_custom_head(head, features, text, focal * torch.nan).isfinite().all():
        raise DepthcalError(
            f'{type(head).__name__} returns non-finite values when batch["focal"] is NaN, which means unknown. '
            "Substitute a default, for example with torch.nan_to_num."
        )
    model = CustomCalibrator(recipe, compute_shape(examples, recipe), head).eval()
    model.domains.load_state_dict(dataset.get_domains(recipe).state_dict())
    dataset.get_held_out_sample(recipe).fit_intervals(model)
    return dataset.create_heads(model, "custom", seed, history or [])
