"""The trainer's choice between the compiled objective and autograd, and their equivalence."""

from dataclasses import replace

import pytest
import torch

from depthcal.calibration import transforms
from depthcal.calibration.heads import CalibrationHeads, HeadOutput
from depthcal.calibration.recipes import DEFAULT, PAPER, RECIPES
from depthcal.kernels.training_step import CompiledObjective
from depthcal.store import Cache
from depthcal.train import Run, TrainingDataset, fused_step, select_splits
from depthcal.train.fused_objective import AutogradObjective, select_objective
from depthcal.train.fused_trainer import FusedTrainer
from tests.generated import generate_cache

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    generate_cache(path := tmp_path_factory.mktemp("objective"), 48, (16, 16))
    return select_splits(Cache(path))


def select_for_recipe(recipe, device="cpu"):
    network = CalibrationHeads(recipe, 3, 3, 2).to(device)
    network.centre += torch.tensor([-1.0, 0.5], device=device)
    return select_objective(network, [recipe, replace(recipe, lambda_env=0.5, lambda_r=0.3)])


def train_history(splits, recipe, device):
    dataset = TrainingDataset(splits, [recipe], device)
    trainer = FusedTrainer(
        dataset.examples, dataset.get_domains(recipe), [Run(recipe)], dataset.get_pixel_loader(recipe)
    )
    for _ in range(trainer.epochs):
        trainer.run_epoch()
    return trainer.histories[0]


@pytest.mark.parametrize("device", DEVICES)
def test_every_named_recipe_uses_the_compiled_objective(device):
    for name, recipe in RECIPES.items():
        assert isinstance(select_for_recipe(recipe, device), CompiledObjective), name


def test_new_transform_uses_autograd(monkeypatch):
    monkeypatch.setitem(transforms.TRANSFORMS, "square", transforms.ParameterTransform(torch.square, torch.sqrt))
    assert isinstance(select_for_recipe(replace(PAPER, mapping="square")), AutogradObjective)


def test_edited_combination_uses_autograd(monkeypatch):
    original = CalibrationHeads.compute_theta

    def compute_damped_theta(self, **outputs):
        theta, mu, radius = original(self, **outputs)
        return HeadOutput(mu + 0.99 * (theta - mu), mu, radius)

    monkeypatch.setattr(CalibrationHeads, "compute_theta", compute_damped_theta)
    assert isinstance(select_for_recipe(PAPER), AutogradObjective)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", [PAPER, DEFAULT], ids=["paper", "default"])
def test_training_is_independent_of_the_objective_and_chunk_size(splits, recipe, device, monkeypatch):
    recipe = replace(recipe, epochs=3, min_steps=0, batch=7, width=16)
    expected = train_history(splits, recipe, "cpu")
    monkeypatch.setattr(fused_step, "MAX_CHUNK_STEPS", 2)
    chunked = train_history(splits, recipe, device)
    monkeypatch.setattr(fused_step, "select_objective", AutogradObjective)
    for history in chunked, train_history(splits, recipe, device):
        for actual, expected_epoch in zip(history, expected, strict=True):
            assert actual == pytest.approx(expected_epoch, rel=2e-3)
