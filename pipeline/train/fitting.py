"""Train any number of runs of the built-in heads on one `TrainingDataset`."""

import logging
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from itertools import count
from threading import Event

import torch

from ..calibration.model import Calibrator
from ..calibration.recipes import Recipe
from ..errors import DepthcalError
from ..heads import Heads, History
from ..store import Cache
from ..utils.concurrency import open_task_pool
from ..utils.progress import Progress, ignore_progress
from .checkpoint import TrainingCheckpoint
from .dataset import TrainingDataset
from .examples import Examples
from .fused_trainer import FusedTrainer, Run
from .statistics import fit_image_statistics

log = logging.getLogger(__name__)

MAX_CPU_GROUP_SIZE = 4
"""The number of runs that share a trainer on a CPU. More gains little, and leaves fewer trainers to run in parallel."""


def fit_heads(
    cache: Cache, dataset: TrainingDataset, runs: Mapping[Run, str], progress: Progress = ignore_progress
) -> Iterator[Heads]:
    """Yield unsaved heads for each run, in any order. `runs` maps each run to the name of its recipe."""
    if any(run.recipe.refit for run in runs) and dataset.refit_examples:
        log.info("Intervals are fitted on held-out frames; the heads are then trained again including those frames.")
    groups = _create_groups(cache, dataset, list(runs))

    def train_group(group: _RunGroup, on_epoch: Callable[[], None]) -> None:
        group.train(on_epoch)
        group.refit(group.runs, on_epoch)

    epoch_count = sum(group.epoch_count + group.refit_epoch_count for group in groups)
    with closing(_run_groups(groups, train_group, epoch_count, progress)) as finished:
        for group in finished:
            yield from (group.create_heads(run, runs[run]) for run in group.runs)
            group.discard_checkpoints()


@contextmanager
def fit_best_heads(
    cache: Cache, dataset: TrainingDataset, runs: Sequence[Run], recipe_name: str, progress: Progress = ignore_progress
) -> Iterator[tuple[Heads, dict[Run, float | None]]]:
    """Train all `runs`, and select the one with the lowest validation AbsRel. Only that one is refitted.

    The checkpoints are deleted only if the `with` block, which should save the heads, succeeds.

    Yields:
        Its unsaved heads, and every run's score, best first. A run that diverged has the score None.
    """
    if not len(dataset.examples.validation):
        raise DepthcalError("A list of values needs validation frames, and there are none. Add frames or a val split.")
    groups = _create_groups(cache, dataset, runs)
    epoch_count = sum(group.epoch_count for group in groups)
    trained = list(_run_groups(groups, _RunGroup.train, epoch_count, progress))
    scores = {run: group.get_validation_score(run) for group in trained for run in group.runs}
    ranking = sorted(runs, key=lambda run: math.inf if (score := scores[run]) is None else score)
    best_group, epochs = next(group for group in groups if ranking[0] in group.runs), count(1)
    best_group.refit(ranking[:1], lambda: progress("Refit", next(epochs), best_group.refit_epoch_count))
    yield best_group.create_heads(ranking[0], recipe_name), {run: scores[run] for run in ranking}
    for group in groups:
        group.discard_checkpoints()


class _RunGroup:
    """Runs that share a trainer. The constructor loads all data that they need, so that threads only read it."""

    def __init__(self, cache: Cache, dataset: TrainingDataset, runs: list[Run]) -> None:
        self.runs, self.dataset, self._storage, recipe = runs, dataset, cache.storage, runs[0].recipe
        self._domains, self._pixel_loader = dataset.get_domains(recipe), dataset.get_pixel_loader(recipe)
        self._held_out_sample = dataset.get_held_out_sample(recipe)
        self._refit_examples = refit_examples = dataset.refit_examples if recipe.refit else None
        self._checkpoints: list[TrainingCheckpoint] = []
        self.epoch_count = recipe.count_epochs(len(dataset.examples.training))
        self.refit_epoch_count = recipe.count_epochs(len(refit_examples.training)) if refit_examples else 0

    def train(self, on_epoch: Callable[[], None]) -> None:
        """Train every run and fit its intervals. `on_epoch` is also called for epochs restored from a checkpoint."""
        trainer = self._run_trainer(self.dataset.examples, self.runs, on_epoch)
        self._models: dict[Run, Calibrator] = dict(zip(self.runs, trainer.export_models(), strict=True))
        self._histories: dict[Run, History] = dict(zip(self.runs, trainer.histories, strict=True))
        for model in self._models.values():
            self._held_out_sample.fit_intervals(model)

    def refit(self, runs: list[Run], on_epoch: Callable[[], None]) -> None:
        """If the recipe refits, replace the networks of `runs` with ones trained on the held-out frames too."""
        if self._refit_examples:
            trainer = self._run_trainer(self._refit_examples, runs, on_epoch)
            for run, refitted in zip(runs, trainer.export_models(), strict=True):
                self._models[run].network = refitted.network
                fit_image_statistics(
                    self._models[run].domains, self._refit_examples.to(torch.device("cpu")), run.recipe
                )

    def _run_trainer(self, examples: Examples, runs: list[Run], on_epoch: Callable[[], None]) -> FusedTrainer:
        trainer = FusedTrainer(examples, self._domains, runs, self._pixel_loader)
        self._checkpoints.append(checkpoint := TrainingCheckpoint(self._storage, self.dataset.digest, trainer))
        checkpoint.restore(trainer)
        for epoch in range(trainer.epochs):
            if epoch == trainer.epoch:
                trainer.run_epoch()
                checkpoint.save_if_due(trainer)
            on_epoch()
        return trainer

    def _is_finite(self, run: Run) -> bool:
        model = self._models[run]
        return all(x.isfinite().all() for x in (*model.network.state_dict().values(), model.domains.spread))

    def get_validation_score(self, run: Run) -> float | None:
        score = self._histories[run][-1]["validation_abs_rel"]
        return score if score is not None and math.isfinite(score) and self._is_finite(run) else None

    def create_heads(self, run: Run, recipe_name: str) -> Heads:
        if not self._is_finite(run):
            raise DepthcalError(
                "Training diverged, and nothing was saved. Check --lr, the depth files and their scale."
            )
        return self.dataset.create_heads(self._models[run], recipe_name, run.seed, self._histories[run])

    def discard_checkpoints(self) -> None:
        for checkpoint in self._checkpoints:
            checkpoint.discard()


def _create_groups(cache: Cache, dataset: TrainingDataset, runs: Sequence[Run]) -> list[_RunGroup]:
    """Group the runs that can share a trainer. The most expensive groups come first, to balance the threads."""
    size = MAX_CPU_GROUP_SIZE if dataset.device.type == "cpu" else len(runs)
    by_recipe: dict[Recipe, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.seed):  # runs with one seed read the same maps in the same step
        by_recipe.setdefault(run.shared_recipe, []).append(run)
    groups = [shared[start : start + size] for shared in by_recipe.values() for start in range(0, len(shared), size)]
    groups.sort(key=lambda group: -len(group) * (group[0].recipe.language + group[0].recipe.vision))
    return [_RunGroup(cache, dataset, group) for group in groups]


def _run_groups(
    groups: Sequence[_RunGroup],
    train_group: Callable[[_RunGroup, Callable[[], None]], None],
    epoch_count: int,
    progress: Progress,
) -> Generator[_RunGroup, None, None]:
    """Yield each group after `train_group` has run on it. On a CPU, groups run in parallel threads."""
    epochs, cancelled = count(1), Event()

    def report_epoch() -> None:
        if cancelled.is_set():
            raise CancelledError
        progress("Train", next(epochs), epoch_count)

    def run_group(group: _RunGroup) -> _RunGroup:
        train_group(group, report_epoch)
        return group

    use_threads = len(groups) > 1 and groups[0].dataset.device.type == "cpu"
    with open_task_pool(len(groups)) as pool:
        try:
            yield from (pool.map if use_threads else map)(run_group, groups)
        finally:
            cancelled.set()
