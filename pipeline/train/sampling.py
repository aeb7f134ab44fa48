"""Which frame, view and caption each ensemble member is trained on."""

import numpy as np
import torch
from torch import Tensor

from ..calibration.recipes import Recipe
from .examples import Examples


def compute_frame_weights(examples: Examples, frames: Tensor, balance: float) -> Tensor:
    """Return sampling probabilities for `frames`, which sum to 1.

    A data set of n frames weighs n ** (1 - balance), and so does a group within its data set. A `balance` of 0 weighs
    all frames equally, and 1 weighs all data sets, and the groups of each, equally.
    """
    domain, group = examples.domain[frames], examples.group[frames]
    weights = group.bincount()[group].double() ** -balance
    domain_totals = weights.new_zeros(len(examples.backbone)).index_add_(0, domain, weights)
    weights *= domain.bincount()[domain].double() ** (1 - balance) / domain_totals[domain]
    return weights / weights.sum()


def select_representative_rows(examples: Examples, recipe: Recipe, max_count: int) -> Tensor:
    """Return at most `max_count` distinct training rows, in random order, drawn as `recipe` weighs them."""
    rows = examples.training
    if recipe.views:
        rows = torch.cat([rows, examples.get_views(rows)])
    weights = compute_frame_weights(examples, rows, recipe.balance).cpu()
    order = torch.multinomial(weights, min(max_count, len(rows)), generator=torch.Generator().manual_seed(0))
    return rows[order.to(rows.device)]


def assign_folds(examples: Examples, recipe: Recipe) -> Tensor:
    """Return, for each training frame, the index of the member that is not trained on it, or -1 for none.

    Whole groups are assigned if a data set has enough of them, and otherwise consecutive frames. A data set with its
    own validation split is not divided.
    """
    folds = torch.full_like(examples.training, -1)
    if not recipe.cross_fit or recipe.members < 2:
        return folds
    for domain_index in examples.cross_fit_domains:
        is_selected = examples.domain[examples.training] == domain_index
        groups, ranks = examples.group[examples.training[is_selected]].unique(return_inverse=True)
        if len(groups) >= recipe.members:
            folds[is_selected] = ranks % recipe.members
        elif len(ranks) > 1:
            folds[is_selected] = torch.arange(len(ranks), device=folds.device) * recipe.members // len(ranks)
    return folds


class EpochSampler:
    """Draws as many samples per epoch as there are training frames."""

    def __init__(self, examples: Examples, recipe: Recipe) -> None:
        self._recipe, self._frames = recipe, examples.training.cpu().numpy()
        self._folds = assign_folds(examples, recipe).cpu().numpy()
        self._weights = compute_frame_weights(examples, examples.training, recipe.balance).cpu().numpy()
        self._captions = examples.caption_rows.cpu().numpy(), examples.caption_offsets.cpu().numpy()
        self._views = examples.view_rows.cpu().numpy(), examples.view_offsets.cpu().numpy()
        self._empty_caption_row = len(examples.embeddings) - 1

    def sample_epoch(self, rng: np.random.Generator, member_index: int) -> np.ndarray:
        """Return (2, frames): rows of the examples in training order, and a row of the caption embeddings for each."""
        recipe, count = self._recipe, len(self._frames)
        order, caption_draws = rng.permutation(count), rng.integers(1 << 62, size=count)
        if recipe.balance or (self._folds == member_index).any():
            # Systematic resampling: each frame is drawn its expected number of times, rounded up or down.
            cumulative = np.cumsum(self._weights * (self._folds != member_index))
            order = cumulative.searchsorted((order + rng.random()) / count * cumulative[-1], "right").clip(
                max=count - 1
            )
        frames = self._frames[order]
        rows, offsets = self._captions
        captions = rows[offsets[frames] + caption_draws % (offsets[frames + 1] - offsets[frames])]
        if recipe.caption_dropout:
            draws = rng.random(count) / recipe.caption_dropout
            captions = np.select([draws < 0.5, draws < 1], [self._empty_caption_row, np.roll(captions, 1)], captions)
        return np.stack([self._sample_views(rng, frames) if recipe.views else frames, captions])

    def _sample_views(self, rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
        """Replace the fraction `recipe.views` of `frames` with one of their views, where they have any."""
        rows, offsets = self._views
        view_counts, samples = offsets[frames + 1] - offsets[frames], frames.copy()
        is_view = (rng.random(len(frames)) < self._recipe.views) & (view_counts > 0)
        samples[is_view] = rows[offsets[frames[is_view]] + rng.integers(view_counts[is_view])]
        return samples
