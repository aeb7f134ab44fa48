"""Prediction intervals: their fit, and their dependence on the distance to the training data."""

import pytest
import torch

import depthcal
from depthcal.calibration.support import FeatureSupport
from depthcal.calibration.uncertainty import (
    HeldOutErrors,
    compute_unknown_focal_factor,
    compute_weighted_quantile,
    fit_spread,
    fit_unknown_focal_factor,
)
from depthcal.kernels import compute_half_width
from tests.generated import generate_cache


def create_errors(error, depth):
    return HeldOutErrors(error.abs(), depth, torch.full((len(error),), 1 / len(error)))


def test_width_depends_on_depth_only_if_narrower():
    torch.manual_seed(0)
    depth, noise = torch.randn(200, 500).mul(0.8).exp(), torch.randn(200, 500)
    constant = fit_spread(create_errors(0.1 * noise, depth), 200, 200)
    assert constant.tolist() == pytest.approx([0.1 * 1.667, 0, 0], rel=0.02)  # the normal quantile for 0.9 * 201 / 200
    error = 0.03 * (1 + depth) * noise
    width = compute_half_width(depth, fit_spread(create_errors(error, depth), 200, 200))
    assert (error.abs() <= width).float().mean() == pytest.approx(0.9045, abs=0.002)
    assert width.mean() < 0.97 * error.abs().quantile(0.9045)


def test_fewer_frames_give_a_wider_interval():
    errors = create_errors(torch.full((3, 10), 0.1), torch.ones(3, 10))
    widths = [float(fit_spread(errors, count, count)[0]) for count in (1, 3, 30, 300)]
    student_quantiles = {1: 6.314, 3: 2.353, 30: 1.697}  # the tabulated one-sided 95% values
    expected = [0.1 * 6 ** (1 / (count + 1)) * quantile / 1.645 for count, quantile in student_quantiles.items()]
    assert widths == pytest.approx([*expected, 0.1], rel=1e-3)


def test_unknown_focal_length_widens_the_interval_most_far_from_the_training_images():
    noise, weight = torch.randn(300, 400, generator=torch.Generator().manual_seed(0)), torch.linspace(0, 1, 300)
    depth, true_factor = torch.ones_like(noise), 1.03 + 0.47 * weight
    known, unknown = create_errors(noise, depth), create_errors(noise * true_factor[:, None], depth)
    full_factor = fit_unknown_focal_factor(known, unknown, torch.tensor([1.0, 0, 0]), weight)
    torch.testing.assert_close(
        compute_unknown_focal_factor(torch.tensor(full_factor), weight), true_factor, rtol=0.01, atol=0
    )


def test_quantile_weighs_rows():
    values = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert compute_weighted_quantile(values, torch.tensor([0.9, 0.1]), 0.8) == 2
    assert compute_weighted_quantile(values, torch.tensor([0.1, 0.9]), 0.8) == 4


def test_support_distance_is_that_to_the_nearest_training_embedding():
    torch.manual_seed(0)
    training, queries, support = torch.randn(40, 300), torch.randn(7, 300), FeatureSupport(300, 64)
    support.fit_embeddings(training)
    expected = torch.cdist(queries * support.gain, training * support.gain).amin(1)
    torch.testing.assert_close(support(queries), expected, rtol=1e-3, atol=0)


def test_out_of_distribution_image_gets_a_wide_interval(trained, dataset):
    frames = dataset.examples.validation
    features = {name: x[frames] for name, x in dataset.examples.features.items()}
    shifted = features | {"hidden": features["hidden"] + 2 * features["hidden"].std(0)}
    near, far = (trained.heads.model(x, None, dataset.examples.focal[frames]).spread[:, 0] for x in (features, shifted))
    assert (far > 4 * near).all() and far.max() <= 2.3 + 1e-6


def test_coverage_holds_on_test_frames(trained):
    (result,) = depthcal.evaluate_heads(depthcal.EvaluateConfig(trained.path, trained.heads))
    assert 0.83 < result.methods["heads"]["coverage"] < 0.98


def test_heads_fitted_on_three_frames_cover_most_pixels(tmp_path):
    generate_cache(tmp_path, 3, (24, 32), dataset="own")
    generate_cache(tmp_path, 40, (24, 32), dataset="own", split="test")
    heads = depthcal.train_heads(depthcal.TrainConfig(tmp_path, epochs=60))
    (result,) = depthcal.evaluate_heads(depthcal.EvaluateConfig(tmp_path, heads))
    assert result.methods["heads"]["coverage"] > 0.83
