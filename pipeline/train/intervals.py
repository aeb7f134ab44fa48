"""Fit the prediction intervals of trained heads to their errors on frames that they were not trained on."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..calibration.domains import NOVELTY_FEATURE, Domains
from ..calibration.model import Calibrator
from ..calibration.recipes import Recipe
from ..calibration.uncertainty import (
    PRIOR_HALF_WIDTH,
    HeldOutErrors,
    compute_distance_weight,
    compute_weighted_quantile,
    compute_width_factor,
    fit_spread,
    fit_unknown_focal_factor,
)
from ..kernels import metric_depth
from .examples import Examples, subsample_indices
from .maps import MapReader
from .sampling import assign_folds, compute_frame_weights
from .statistics import fit_image_statistics

MAX_FRAMES, MAX_VIEWS, PIXEL_COUNT = 256, 512, 256
"""The size of the sample: frames and views per data set, and pixels per image."""
DISTANCE_QUANTILES = 0.1, 0.98
"""Of the held-out images' distances: the ends of `Domains.distance_range`."""


class HeldOutPredictions(NamedTuple):
    """For B held-out images, in the order of `HeldOutSample.rows`."""

    with_focal: Tensor
    """(B, 2) alpha and beta, like `without_focal`."""
    without_focal: Tensor


class HeldOutSample:
    """Validation frames and cross-validation folds with their views and a sample of their pixels, on the CPU."""

    def __init__(self, examples: Examples, domains: Domains, recipe: Recipe, maps: MapReader) -> None:
        self.examples = examples = examples.to(torch.device("cpu"))
        training_folds = assign_folds(examples, recipe)
        folds = torch.full_like(examples.domain, -1).index_put_((examples.training,), training_folds)
        candidates = torch.cat([examples.validation, examples.training[training_folds >= 0]]).sort().values
        frames = _subsample_domains(examples, candidates, MAX_FRAMES)
        views = _subsample_domains(examples, examples.get_views(frames), MAX_VIEWS) if recipe.views else frames[:0]
        self.frame_count, self.rows = len(frames), torch.cat([frames, views])
        if not self.frame_count:
            return
        self.folds = folds[examples.parent[self.rows]]
        self.weight = torch.cat([compute_frame_weights(examples, rows, recipe.balance) for rows in (frames, views)])
        self.weight /= self.weight.sum()
        self.y, self.depth = maps.sample_pixels(self.rows.tolist(), PIXEL_COUNT)
        self.fold_domains = dict(self._fit_fold_domains(copy.deepcopy(domains).cpu(), training_folds, recipe))
        self._measure_distances()

    def _measure_distances(self) -> None:
        """Set each image's distance to the training images of its fold, and the range of those distances."""
        self.distance = torch.empty(len(self.rows))
        for fold, domains in self.fold_domains.items():
            embedding = self.examples.features[NOVELTY_FEATURE][self.rows[self.folds == fold]]
            self.distance[self.folds == fold] = domains.compute_support_distance(embedding)
        quantiles = [compute_weighted_quantile(self.distance[:, None], self.weight, x) for x in DISTANCE_QUANTILES]
        self.distance_range = torch.stack(quantiles)
        for domains in self.fold_domains.values():
            domains.distance_range.copy_(self.distance_range)

    def _fit_fold_domains(self, domains: Domains, folds: Tensor, recipe: Recipe) -> Iterator[tuple[int, Domains]]:
        """Yield each fold with the image statistics of the frames that its member was trained on."""
        for fold in self.folds.unique().tolist():
            fold_domains = copy.deepcopy(domains)
            if fold >= 0:
                examples = replace(self.examples, training=self.examples.training[folds != fold])
                fit_image_statistics(fold_domains, examples, recipe)
            yield fold, fold_domains

    @torch.no_grad()
    def predict_held_out(self, model: Calibrator, has_caption: bool = True) -> HeldOutPredictions:
        """Run `model` on the validation images, and on each fold only the member that was not trained on it."""
        examples, count = self.examples, len(self.rows)
        predictions = HeldOutPredictions(torch.empty(count, 2), torch.empty(count, 2))
        for fold, domains in self.fold_domains.items():
            rows = self.rows[is_selected := self.folds == fold]
            member = model if fold < 0 else model.extract_member(fold, domains)
            features = {name: x[rows] for name, x in examples.features.items()}
            text, focal, domain = examples.get_first_captions(rows), examples.focal[rows], examples.domain[rows]
            text = text if has_caption else model.empty_caption.expand_as(text)
            for output, value in (predictions.with_focal, focal), (predictions.without_focal, focal * torch.nan):
                output[is_selected] = member.predict_parameters(features, text, value, domain)[0]
        return predictions

    def compute_errors(self, parameters: Tensor, width_factor: Tensor) -> HeldOutErrors:
        """Return the errors of `parameters` (B, 2), divided by `width_factor` (B,)."""
        alpha, beta = parameters[:, :1], parameters[:, 1:]
        max_depth = torch.tensor(self.examples.max_depth)[self.examples.domain[self.rows], None]
        depth = metric_depth(self.y, alpha, beta).minimum(max_depth)
        reference_depth = metric_depth(self.examples.features["level"][self.rows], alpha, beta)
        error = (depth / self.depth).log().abs() / width_factor[:, None]
        return HeldOutErrors(error, depth / reference_depth, self.weight)

    def fit_intervals(self, model: Calibrator) -> None:
        """Set the interval buffers of `model.domains`. `model` is on the CPU."""
        domains = model.domains
        if not self.frame_count:
            domains.spread[:, 0] = PRIOR_HALF_WIDTH
            return
        domains.distance_range.copy_(self.distance_range)
        with_focal, without_focal = self.predict_held_out(model)
        width_factor = compute_width_factor(self.distance, domains.distance_range)
        errors = self.compute_errors(with_focal, width_factor)
        group_weights = self.examples.group[self.rows].bincount(self.weight)
        group_count = 1 / float(group_weights.square().sum())  # Kish's effective sample size
        domains.spread[:] = spread = fit_spread(errors, self.frame_count, group_count)
        if model.uses_focal:
            unknown_errors = self.compute_errors(without_focal, width_factor)
            distance_weight = compute_distance_weight(self.distance, domains.distance_range)
            domains.unknown_focal_factor.fill_(
                fit_unknown_focal_factor(errors, unknown_errors, spread, distance_weight)
            )


def _subsample_domains(examples: Examples, rows: Tensor, max_count: int) -> Tensor:
    domain_indices = range(len(examples.backbone))
    return torch.cat([subsample_indices(examples.filter_by_domain(rows, k), max_count) for k in domain_indices])
