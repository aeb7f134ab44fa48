"""Train and score the heads of every experiment for one model set."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..calibration.recipes import PAPER, Recipe, get_recipe
from ..data.datasets import get_dataset
from ..data.protocols import get_protocol
from ..errors import DepthcalError
from ..evaluate import EvaluationResult, score_split
from ..evaluate.scoring import BASELINES
from ..heads import RECORD, Heads
from ..train import Run, Splits, TrainingDataset, fit_heads, get_directory_name
from ..utils.progress import Progress
from .document import format_dataset_names
from .model_sets import ModelSet

log = logging.getLogger(__name__)

HEADS_DIRECTORY = "heads/report"
"""Relative to the cache. It is nested so that `evaluate` and `predict` do not select these heads by default."""
PAPER_TRAINING = ("nyu", "kitti")
LAMBDAS = (0.001, 0.003, 0.01, 0.03, 0.1)
METHODS = ("image", "rsa", "paper", "default")
ABLATIONS = ("prior-only", "no-envelope", "no-oracle", "no-cal", "no-env")

DatasetNames = tuple[str, ...]
"""Data sets that are trained on together."""


class RunOptions(NamedTuple):
    """Options that apply to every run. None selects the default."""

    seeds: int
    depth_loss: str | None
    epochs: int | None
    device: str | None


@dataclass
class Study:
    """Experiments that train on each of `single_datasets` separately, and on `joint_datasets` together."""

    models: ModelSet
    options: RunOptions
    single_datasets: list[str]
    joint_datasets: DatasetNames
    lambda_r: float = PAPER.lambda_r
    lambda_scores: dict[float, list[float]] = field(default_factory=dict)
    """Each lambda_r's validation AbsRel, by seed. Empty if `joint_datasets` have no validation frames."""
    heads: dict[DatasetNames, dict[str, list[Heads]]] = field(default_factory=dict)
    """Training data sets -> recipe name -> one heads per seed."""
    results: dict[str, EvaluationResult] = field(default_factory=dict)
    """By test data set. Trained methods are named by `format_run_name`."""

    @property
    def ablation_dataset(self) -> str | None:
        """The data set of Tables V to VII."""
        return next((name for name in self.single_datasets if (name, "test") in self.models.splits), None)

    def find_trainings(self, dataset: str) -> list[DatasetNames]:
        """Return the trainings whose heads are scored on `dataset`, starting with that on `dataset` alone."""
        entry = self.models.splits[dataset, "test"].entry
        candidates = [
            training for training in dict.fromkeys([(dataset,), self.joint_datasets]) if training in self.heads
        ]
        return [
            training
            for training in candidates
            if not self.heads[training]["paper"][0].find_mismatch(entry.backbone, entry.text, dataset)
        ]


def list_run_names(study: Study, training: DatasetNames, method: str) -> list[str]:
    """Return the keys of `method` in the study's results: one per seed for a recipe, or the name of a baseline."""
    if method in BASELINES:
        return [method]
    return [format_run_name(training, method, seed) for seed in range(study.options.seeds)]


def format_run_name(training: DatasetNames, recipe: str, seed: int = 0) -> str:
    return f"{'+'.join(training)}/{recipe}/{seed}"


def plan_study(models: ModelSet, datasets: Sequence[str], options: RunOptions) -> Study:
    """Select the training data sets. By default, joint training uses NYUv2 and KITTI if both are cached, else all."""
    cached = models.list_datasets("train")
    single_datasets = [name for name in cached if (name in datasets if datasets else not get_dataset(name).zero_shot)]
    use_paper_datasets = not datasets and set(PAPER_TRAINING) <= set(single_datasets)
    return Study(models, options, single_datasets, PAPER_TRAINING if use_paper_datasets else tuple(single_datasets))


def run_study(study: Study, progress: Progress) -> None:
    """Train the heads that the cache lacks, and score all of them."""
    if not study.single_datasets:
        return
    for training in dict.fromkeys([study.joint_datasets, *((name,) for name in study.single_datasets)]):
        _train_all_recipes(study, training, progress)
    for dataset in study.models.list_datasets("test"):
        # The first heads provide the constant baseline. Only the default recipe corrects it for the focal length.
        heads = {
            format_run_name(training, recipe, seed_heads.seed): seed_heads
            for training in study.find_trainings(dataset)
            for recipe, seeds in sorted(study.heads[training].items(), key=lambda item: item[0] != "default")
            if recipe in METHODS or training == (dataset,)
            for seed_heads in seeds
        }
        if heads:
            split = study.models.splits[dataset, "test"]
            protocol, device = get_protocol(dataset), study.options.device
            study.results[dataset] = score_split(heads, split, protocol, progress=progress, device=device)


def _train_all_recipes(study: Study, training: DatasetNames, progress: Progress) -> None:
    """Add the heads for `training` to `study`. The joint training must run first, because it selects lambda_r."""
    options, splits = study.options, study.models.splits
    names = METHODS + ABLATIONS * (training == (study.ablation_dataset,))
    recipes = {name: get_recipe(name, options.depth_loss, options.epochs) for name in names}
    sets = [Splits(splits[name, "train"], splits.get((name, "val"))) for name in sorted(training)]
    dataset = TrainingDataset(sets, list(recipes.values()), options.device, progress)

    def get_heads(recipe_names: Mapping[Recipe, str], progress_label: str) -> list[list[Heads]]:
        runs = {Run(recipe, seed): name for recipe, name in recipe_names.items() for seed in range(options.seeds)}
        heads_by_run = _load_or_fit_heads(
            study.models, dataset, runs, lambda _, done, total: progress(progress_label, done, total)
        )
        return [[heads_by_run[Run(recipe, seed)] for seed in range(options.seeds)] for recipe in recipe_names]

    if training == study.joint_datasets:
        grid = get_heads(
            {replace(recipes["paper"], lambda_r=value): "paper" for value in LAMBDAS}, "Search for lambda_r"
        )
        for value, seeds in zip(LAMBDAS, grid, strict=True):
            if scores := [s for seed_heads in seeds if (s := seed_heads.history[-1]["validation_abs_rel"]) is not None]:
                study.lambda_scores[value] = scores
        study.lambda_r = min(
            study.lambda_scores, key=lambda value: float(np.mean(study.lambda_scores[value])), default=PAPER.lambda_r
        )
    for name, recipe in recipes.items():
        if recipe.envelope and name != "default":
            recipes[name] = replace(recipe, lambda_r=study.lambda_r)
    trained = get_heads(
        {recipe: name for name, recipe in recipes.items()}, f"Train on {format_dataset_names(*training)}"
    )
    study.heads[training] = dict(zip(names, trained, strict=True))


def _load_or_fit_heads(
    models: ModelSet, dataset: TrainingDataset, runs: Mapping[Run, str], progress: Progress
) -> dict[Run, Heads]:
    cache, heads_by_run = models.cache, {}
    directories = {run: f"{HEADS_DIRECTORY}/{get_directory_name(dataset, name, *run)}" for run, name in runs.items()}
    for run, directory in directories.items():
        if RECORD in cache.storage.list_names(directory):
            try:
                heads_by_run[run] = Heads.load(f"{cache.url}/{directory}")
            except DepthcalError as error:
                log.warning("Retraining %s, which cannot be loaded: %s", directory, error.args[0])
    if missing := {run: name for run, name in runs.items() if run not in heads_by_run}:
        for heads in fit_heads(cache, dataset, missing, progress):
            run = Run(heads.model.recipe, heads.seed)
            heads.save(f"{cache.url}/{directories[run]}")
            heads_by_run[run] = heads
    return heads_by_run
