"""The camera model and the constant baselines."""

import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from depthcal.calibration.camera import FocalEstimator, compute_canonical_factor
from depthcal.calibration.recipes import DEFAULT
from depthcal.store import Cache
from depthcal.train import Run, TrainingDataset, fit_heads, select_splits


@pytest.fixture
def predict(trained, dataset):
    frames = dataset.examples.validation
    features = {name: x[frames] for name, x in dataset.examples.features.items()}

    def run_model(focal, model=trained.heads.model, **changed):
        with torch.no_grad():
            return model(features | changed, None, torch.zeros(frames.shape) + focal)

    return run_model


def test_depth_near_the_training_images_is_a_power_of_the_focal_length(trained, predict):
    model = copy.deepcopy(trained.heads.model)
    model.domains.distance_range.fill_(math.inf)
    predict = partial(predict, model=model)
    short, long = predict(1.1), predict(2.2)
    torch.testing.assert_close(short.alpha / long.alpha, torch.full_like(short.alpha, 2**DEFAULT.focal_exponent))
    torch.testing.assert_close(short.beta / long.beta, short.alpha / long.alpha)
    torch.testing.assert_close(predict(2.0, trim=torch.full((len(short.alpha), 1), 1.1)).alpha, long.alpha)


def test_depth_and_interval_are_continuous_at_the_training_camera(predict):
    exact, nearby = predict(1.1), predict(1.1 * 519 / 518.86)
    for name in "alpha", "beta", "spread":
        torch.testing.assert_close(getattr(nearby, name), getattr(exact, name), rtol=3e-4, atol=0)


def test_unknown_focal_length_is_estimated_and_widens_the_interval(predict):
    unknown = predict(math.nan)
    assert unknown.assumed_focal.tolist() == pytest.approx([1.1] * len(unknown.alpha), rel=1e-4)
    known = predict(unknown.assumed_focal)
    excess_variance = (unknown.spread[:, 0] ** 2 - known.spread[:, 0] ** 2) / 1.645**2
    torch.testing.assert_close(unknown.alpha, known.alpha * excess_variance.exp())
    assert (unknown.spread[:, 0] > known.spread[:, 0]).all()


def test_canonical_focal_length_is_the_same_in_both_orientations():
    features = {"aspect": torch.tensor([[16 / 9], [9 / 16]]), "trim": torch.ones(2, 1)}
    assert (1000 / 900 * compute_canonical_factor(features)).tolist() == pytest.approx([1000 / (1600 * 900) ** 0.5] * 2)


def test_focal_estimator_recovers_a_linear_relation_within_its_range():
    embedding = torch.randn(400, 6, generator=torch.Generator().manual_seed(0))
    features = {"aspect": torch.ones(400, 1), "trim": torch.ones(400, 1)}
    focal, estimator = (0.2 * embedding[:, 0] + 0.1).exp(), FocalEstimator(6)
    assert estimator(embedding, features).isnan().all()
    known_focal, ones = focal.where(torch.arange(400) % 2 == 0, math.nan), torch.ones(400)
    estimator.fit_regression(embedding, ones, known_focal, ones, torch.ones(6))
    torch.testing.assert_close(estimator(embedding, features), focal, rtol=0.01, atol=0)
    assert estimator(1000 * embedding, features).max() <= focal.max() * math.exp(0.3) + 1e-6


@pytest.mark.parametrize("exponent", [0.0, 0.6])
def test_heads_trained_without_intrinsics_report_that_they_ignore_the_focal_length(trained, predict, exponent):
    recipe, cache = replace(DEFAULT, focal_exponent=exponent, epochs=1, min_steps=0, refit=False), Cache(trained.path)
    dataset = TrainingDataset(select_splits(cache), [recipe], "cpu")
    dataset.examples.focal.fill_(math.nan)
    (heads,) = fit_heads(cache, dataset, {Run(recipe): "default"})
    assert trained.heads.uses_focal and not heads.uses_focal
    assert torch.equal(predict(2.0, heads.model).alpha, predict(math.nan, heads.model).alpha)


def test_zero_shot_baselines_include_each_fit_with_each_focal_correction(trained):
    heads, (training_set,) = trained.heads, trained.heads.training_sets
    focal, fit = torch.tensor([2.2, math.nan]), torch.tensor(training_set.global_fit)
    correction = 0.5**DEFAULT.focal_exponent
    expected = torch.tensor([[1, 1, correction, 0.5], [1, 1, 1, 1]])[..., None] * fit
    torch.testing.assert_close(heads.compute_baselines(focal, "other", training_set.backbone), expected)
    torch.testing.assert_close(heads.compute_baselines(focal, "own", training_set.backbone), expected[:, 2:3])
