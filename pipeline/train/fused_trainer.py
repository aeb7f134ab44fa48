"""The epoch loop around `FusedStep`. It trains several runs at once, as members of one ensemble."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..calibration.domains import Domains
from ..calibration.heads import CalibrationHeads
from ..calibration.losses import TERM_NAMES, sum_loss_terms
from ..calibration.model import Calibrator
from ..calibration.recipes import Recipe
from ..calibration.transforms import TRANSFORMS, clamp_oracle
from ..heads import History
from ..kernels import COLUMNS, compute_adamw_hyperparameters, depth_metrics
from .dataset import compute_shape
from .examples import Examples, PixelLoader, subsample_indices
from .fused_step import FrameTargets, FusedStep
from .sampling import EpochSampler
from .statistics import MAX_SAMPLE_FRAMES

log = logging.getLogger(__name__)

MAX_VALIDATION_COUNT, MAX_VALIDATION_FRAMES = 50, 512
"""A run is validated after at most this many epochs, including the last, on at most this many frames."""
MAX_INITIAL_THETA = 5.0
"""The bound on |theta| at initialization. Outdoors the clamped oracle's beta would otherwise saturate the sigmoid."""


class Run(NamedTuple):
    recipe: Recipe
    seed: int = 0

    @property
    def shared_recipe(self) -> Recipe:
        """The recipe without its loss weights and optimizer settings. Runs can share a trainer if it is equal."""
        recipe = replace(self.recipe, first_rate=1.0, last_rate=0.0, weight_decay=0.0, decay_steps=None)
        return replace(recipe, lambda_env=0.0, lambda_r=0.0, lambda_cal=0.0)


class FusedTrainer:
    """Trains runs with the same `shared_recipe`, one epoch per call. Other runs affect only a run's rounding."""

    def __init__(self, examples: Examples, domains: Domains, runs: Sequence[Run], pixel_loader: PixelLoader) -> None:
        self.examples, self.domains, self.runs, self.pixel_loader = examples, domains, runs, pixel_loader
        self.recipe = recipe = runs[0].shared_recipe
        self.transform, self.device = TRANSFORMS[recipe.mapping], examples.training.device
        self.shape = compute_shape(examples, recipe)
        self.epoch, self.epochs = 0, recipe.count_epochs(len(examples.training))
        self.steps_per_epoch = math.ceil(len(examples.training) / recipe.batch)
        self.seeds = [(run.seed, member) for run in runs for member in range(recipe.members)]
        self.histories: list[History] = [[] for _ in runs]

        self._sampler = EpochSampler(examples, recipe)
        self.targets = self._compute_targets()
        self.network = self._initialize_network()
        member_recipes = [run.recipe for run in runs for _ in range(recipe.members)]
        self.fused_step = FusedStep(self.network, member_recipes, examples, self.targets, pixel_loader)

    def _compute_targets(self) -> FrameTargets:
        examples = self.examples
        units = self.domains.compute_units(self.recipe, examples.features, examples.focal, examples.domain)
        oracle = examples.oracle / units
        return FrameTargets(units, clamp_oracle(oracle).float(), self.transform.unconstrain(oracle).float())

    def _initialize_network(self) -> CalibrationHeads:
        recipe, examples = self.recipe, self.examples
        network = CalibrationHeads(recipe, self.shape.feature_width, self.shape.text_width, len(self.seeds))
        for member, seed in enumerate(self.seeds):
            generator = torch.Generator().manual_seed(int(np.random.default_rng(seed).integers(1 << 62)))
            for mlp in network.mlps.values():
                mlp.initialize_member(member, generator)
        network.to(self.device)
        median_theta = self.targets.oracle_theta[examples.training].median(0).values
        network.centre.copy_(median_theta.clamp(-MAX_INITIAL_THETA, MAX_INITIAL_THETA))
        if recipe.standardise:
            features = examples.gather_features(
                recipe.features, subsample_indices(examples.training, MAX_SAMPLE_FRAMES)
            )
            text = examples.embeddings[subsample_indices(examples.caption_rows, MAX_SAMPLE_FRAMES)].float()
            for name, standardizer in network.standardizers.items():
                standardizer.fit_statistics(text if name == "prior" else features)
        return network

    def run_epoch(self) -> None:
        """Train one epoch, and append it to each run's history."""
        schedule = torch.stack([self._compute_schedule(run.recipe) for run in self.runs], 1)
        schedule = schedule.repeat_interleave(self.recipe.members, 1).to(self.device)
        term_sums = self.fused_step.run_steps(self.sample_epoch(), schedule)
        self.epoch += 1
        self._record_epoch(term_sums)

    def _compute_schedule(self, recipe: Recipe) -> Tensor:
        """Return (steps, 4): AdamW's hyperparameters for each step of this epoch."""
        step_count, first_step = self.epochs * self.steps_per_epoch, self.epoch * self.steps_per_epoch
        weight_decay = recipe.compute_weight_decay(step_count)
        rows = [
            compute_adamw_hyperparameters(recipe.compute_learning_rate(step, step_count), weight_decay, step + 1)
            for step in range(first_step, first_step + self.steps_per_epoch)
        ]
        return torch.tensor(rows)

    def sample_epoch(self) -> Tensor:
        """Return (2, G, frames): each member's rows of the examples in this epoch, and a caption row for each."""
        samples = [
            self._sampler.sample_epoch(np.random.default_rng((seed, member, self.epoch + 1)), member)
            for seed, member in self.seeds
        ]
        return torch.from_numpy(np.stack(samples, 1)).to(self.device)

    def _record_epoch(self, term_sums: Tensor) -> None:
        sums = term_sums.view(len(TERM_NAMES), len(self.runs), -1).mean(2)
        means = (sums / len(self.examples.training)).T.tolist()
        is_validated = (self.epochs - self.epoch) % math.ceil(self.epochs / MAX_VALIDATION_COUNT) == 0
        scores = self._compute_validation_scores() if is_validated else [None] * len(self.runs)
        for run, history, values, score in zip(self.runs, self.histories, means, scores, strict=True):
            terms = dict(zip(TERM_NAMES, values, strict=True))
            loss = sum_loss_terms(terms, run.recipe)
            history.append({"epoch": self.epoch, "loss": loss, **terms, "validation_abs_rel": score})
            log.debug("Seed %d: %s", run.seed, history[-1])

    @torch.no_grad()
    def _compute_validation_scores(self) -> Sequence[float | None]:
        """Return each run's AbsRel on the sketches of the validation frames, or None if there are none."""
        examples, run_count = self.examples, len(self.runs)
        frames = subsample_indices(examples.validation, MAX_VALIDATION_FRAMES)
        if not len(frames):
            return [None] * run_count
        features = examples.gather_features(self.recipe.features, frames)
        theta = self.network(features, examples.get_first_captions(frames)).theta
        theta = theta.view(run_count, -1, len(frames), 2).mean(1)
        alpha, beta = (self.transform.constrain(theta) * self.targets.units[frames]).view(-1, 2).unbind(1)
        table = depth_metrics(examples.sketches, frames.repeat(run_count), alpha, beta, 1e-3, max(examples.max_depth))
        return table[:, COLUMNS.index("abs_rel")].view(run_count, -1).mean(1).tolist()

    def get_state(self) -> dict[str, Tensor]:
        """Return references to the tensors that, with `epoch`, determine the rest of the training."""
        layers = self.fused_step.moments.items()
        moments = {f"moments.{name}.{index}": x for name, tensors in layers for index, x in enumerate(tensors)}
        return self.network.state_dict() | moments

    def export_models(self) -> list[Calibrator]:
        """Return a CPU copy of each run's current heads, without intervals."""
        models = [Calibrator(run.recipe, self.shape).eval() for run in self.runs]
        for index, model in enumerate(models):
            start = index * self.recipe.members
            model.network.load_state_dict(self.network.copy_member_state(start, start + self.recipe.members))
            model.domains.load_state_dict(self.domains.state_dict())
            model.empty_caption.copy_(self.examples.embeddings[-1])
        return models
