"""The `train-heads` stage: from cached splits to saved heads."""

import logging
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Integral
from typing import Any

from ..calibration.overrides import expand_grid
from ..calibration.recipes import RECIPES, Recipe, get_recipe
from ..errors import DepthcalError
from ..heads import Heads, HeadsSource, load_heads
from ..store import Cache
from ..store.index import format_model_options
from ..utils.hashing import hash_bytes, serialize_json
from ..utils.progress import Progress, ignore_progress
from .adaptation import adapt_heads, select_compatible_splits
from .dataset import TrainingDataset
from .fitting import fit_best_heads, fit_heads
from .fused_trainer import Run
from .split_selection import Splits, select_splits

log = logging.getLogger(__name__)

MIN_FRAME_COUNT = 100
"""With fewer training frames, adapting the starter heads is recommended."""


@dataclass(frozen=True)
class TrainConfig:
    """The arguments of `train_heads`. Invalid values raise `DepthcalError` on construction."""

    cache: str | os.PathLike[str] = "cache"
    datasets: Sequence[str] = ()
    """By default every data set with a cached training split."""
    recipe: str | Recipe = "default"
    depth_loss: str | None = None
    """Overrides the recipe's: "exact" or "sketch"."""
    epochs: int | Sequence[int] | None = None
    seed: int = 0
    out: str | os.PathLike[str] | None = None
    """By default a directory under the cache's heads/."""
    backbones: Sequence[str] = ()
    text_encoder: str | None = None
    """With `backbones`, selects among the frozen models of a cache that holds several."""
    device: str | None = None
    lr: float | Sequence[float] | None = None
    """The initial learning rate. The final one is scaled by the same factor."""
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Values for any fields of the recipe. Here and in `epochs` and `lr`, a list gives candidates to select from."""
    init: HeadsSource | None = None
    """Heads to adapt instead of training new ones. They determine the recipe and the frozen models."""

    def __post_init__(self) -> None:
        for name in "datasets", "backbones":
            names = getattr(self, name)
            if (
                not isinstance(names, Collection)
                or isinstance(names, str)
                or not all(isinstance(x, str) for x in names)
            ):
                raise DepthcalError(f'{name} must be a list of names, such as ["a", "b"]; got {names!r}.')
        if not isinstance(self.seed, Integral) or isinstance(self.seed, bool) or self.seed < 0:
            raise DepthcalError(f"seed must be an integer, 0 or more; got {self.seed!r}.")
        if not isinstance(self.overrides, Mapping):
            raise DepthcalError(f"overrides must be a dict from recipe fields to values; got {self.overrides!r}.")
        has_recipe_options = list(self.list_candidates()) != [get_recipe("default")]
        if self.init and (has_recipe_options or self.backbones or self.text_encoder):
            raise DepthcalError(
                "--init keeps the networks and frozen models of the initial heads, so it takes no --recipe, --epochs, "
                "--lr, --depth-loss, --set, --backbone or --text-encoder. Remove those options, or --init."
            )

    def list_candidates(self) -> dict[Recipe, dict[str, Any]]:
        """Return each recipe to train, with the override values that produced it."""
        overrides = dict(self.overrides)
        for name in "depth_loss", "epochs", "lr":
            if (value := getattr(self, name)) is not None:
                if name in overrides:
                    raise DepthcalError(f"{name} is given both as an option and as an override. Give it once.")
                overrides[name] = value
        return expand_grid(get_recipe(self.recipe), overrides)


def train_heads(config: TrainConfig, progress: Progress = ignore_progress) -> Heads:
    """Train heads and save them; from several candidates, those with the lowest validation AbsRel.

    An interrupted run resumes from its last checkpoint.
    """
    if config.out and os.path.isfile(config.out):
        raise DepthcalError(f"{config.out} is a file. Give --out a directory.")
    candidates, cache, seed = config.list_candidates(), Cache(config.cache), int(config.seed)
    if config.init:
        return _adapt_and_save(config, config.init, cache)
    name = config.recipe
    if isinstance(name, Recipe):
        name = next((key for key, recipe in RECIPES.items() if recipe == config.recipe), "recipe")
    sets = select_splits(cache, config.datasets, config.backbones, config.text_encoder)
    _recommend_adaptation(cache, sets)
    dataset = TrainingDataset(sets, list(candidates), config.device, progress)
    runs = [Run(recipe, seed) for recipe in candidates]

    def save_heads(heads: Heads) -> None:
        heads.save(config.out or f"{cache.url}/heads/{get_directory_name(dataset, name, heads.model.recipe, seed)}")

    if len(runs) == 1:
        for heads in fit_heads(cache, dataset, {runs[0]: name}, progress):
            save_heads(heads)  # before the generator resumes and discards the checkpoints
    else:
        with fit_best_heads(cache, dataset, runs, name, progress) as (heads, scores):
            heads.sweep = [{"overrides": candidates[run.recipe], "validation_abs_rel": x} for run, x in scores.items()]
            save_heads(heads)
    return heads


def _adapt_and_save(config: TrainConfig, source: HeadsSource, cache: Cache) -> Heads:
    initial = load_heads(cache.url, source)
    sets = select_compatible_splits(cache, initial, config.datasets)
    dataset = TrainingDataset(sets, [replace(initial.model.recipe, views=0.0)], "cpu")
    heads = adapt_heads(initial, dataset, int(config.seed))
    datasets = "+".join(pair.train.entry.dataset for pair in sets)[:100]
    digest = hash_bytes(serialize_json([dataset.digest, initial.created]))
    heads.save(config.out or f"{cache.url}/heads/adapted-{datasets}-{digest[:8]}")
    return heads


def _recommend_adaptation(cache: Cache, sets: Sequence[Splits]) -> None:
    if (frame_count := sum(len(pair.train) for pair in sets)) >= MIN_FRAME_COUNT:
        return
    options = [word for pair in sets for word in ("--dataset", pair.train.entry.dataset)]
    command = shlex.join(["depthcal", "train-heads", "--init", "starter", *options, "--cache", cache.url])
    log.info("With only %d frames, adapting the shipped heads is usually more accurate: `%s`", frame_count, command)
    starter = Heads.load("starter")
    if any(starter.find_mismatch(pair.train.entry.backbone, pair.train.entry.text) for pair in sets):
        models = shlex.join(format_model_options(starter.get_backbone(None), starter.text))
        log.info("For that, first run `depthcal extract` again with `%s`.", models)


def get_directory_name(dataset: TrainingDataset, name: str, recipe: Recipe, seed: int) -> str:
    """Return a directory name that is equal for two runs only if they give the same heads."""
    datasets = "+".join(pair.train.entry.dataset for pair in dataset.sets)[:100]
    return f"{name}-{datasets}-seed{seed}-{hash_bytes(serialize_json([dataset.digest, asdict(recipe)]))[:8]}"
