"""Known distances, sparse depth and known lengths."""

import math
from dataclasses import replace

import numpy as np
import pytest

from depthcal.errors import DepthcalError
from depthcal.predict import fit_known_distances
from tests.predict import fakes
from tests.predict.fakes import create_prediction, create_prediction_from_depth

Y = np.tile(np.linspace(1, 5, 101), (40, 1))
Y[:5] = 0
TRUTH = 1 / (0.3 * Y + 0.05)
MISCALIBRATED = create_prediction(Y, alpha=0.1, beta=0.1)


def draw_points(count, seed=0):
    rng = np.random.default_rng(seed)
    columns, rows = rng.integers(0, 101, count), rng.integers(5, 40, count)
    return np.stack([columns, rows, TRUTH[rows, columns]], axis=1)


def test_one_distance_fixes_the_scale_and_keeps_the_interval_ratio():
    prediction = create_prediction(Y, alpha=0.3 / 7, beta=0.05 / 7)
    fitted = fit_known_distances(prediction, [(80, 20, TRUTH[20, 80])])
    assert fitted.pinned == "scale"
    np.testing.assert_allclose(fitted.depth, TRUTH, rtol=1e-5)
    np.testing.assert_allclose(fitted.bounds()[1] * 7, prediction.bounds()[1], rtol=1e-4)


def test_known_scale_limits_an_out_of_distribution_interval():
    fitted = fit_known_distances(replace(MISCALIBRATED, spread=(2.0, 0.0, 0.0)), [(80, 20, 3.0)])
    assert fitted.bounds()[1][20, 80] == pytest.approx(3 * math.exp(0.6), rel=1e-4)


@pytest.mark.parametrize("count", [2, 3, 50, 10_000])
def test_exact_distances_recover_scale_and_shift(count):
    fitted = fit_known_distances(MISCALIBRATED, draw_points(count))
    assert fitted.pinned == "scale and shift"
    assert (fitted.alpha, fitted.beta) == pytest.approx((0.3, 0.05), rel=1e-3)
    np.testing.assert_array_equal(fitted.out_of_range, Y == 0)


@pytest.mark.parametrize("seed", range(5))
def test_30_percent_outliers_and_noise_change_depth_by_under_3_percent(seed):
    points, rng = draw_points(50, seed), np.random.default_rng(seed)
    points[:, 2] *= np.exp(rng.normal(0, 0.01, 50))
    points[:15, 2] *= rng.choice([0.001, 0.3, 3, 100], 15)
    fitted = fit_known_distances(MISCALIBRATED, points)
    np.testing.assert_allclose(fitted.depth[5:], TRUTH[5:], rtol=0.03)
    assert (fitted.known_fit.point_count, fitted.known_fit.inlier_count) == (50, 35)


def test_many_points_set_the_interval_from_their_residuals():
    scene_truth = TRUTH * np.exp(np.random.default_rng(0).laplace(0, 0.03, TRUTH.shape))
    points = draw_points(500)
    points[:, 2] = scene_truth[points[:, 1].astype(int), points[:, 0].astype(int)]
    near, far = fit_known_distances(MISCALIBRATED, points).bounds()
    assert 0.87 < ((near <= scene_truth) & (scene_truth <= far))[5:].mean() < 0.95


@pytest.mark.parametrize("second", [(50, 30, 3.0), (50, 30, 3.1), (52, 30, 2.9)])
def test_distances_at_one_depth_fix_only_the_scale(second):
    fitted = fit_known_distances(create_prediction(Y, alpha=0.1, beta=0.4), [(50, 10, 3.0), second])
    assert (fitted.pinned, fitted.beta / fitted.alpha) == ("scale", pytest.approx(4))
    assert fitted.depth[10, 50] == pytest.approx(3, rel=0.02)


def test_trusted_range_is_rescaled_with_the_depth():
    prediction = create_prediction_from_depth(np.full((20, 20), 30.0), trusted_range=(0.5, 80))
    assert not fit_known_distances(prediction, [(5, 5, 0.2)]).out_of_range.any()


def test_low_resolution_sparse_depth_skips_missing_values_and_sky(caplog):
    sparse_depth = np.zeros((8, 20))
    sparse_depth[1::2, ::3] = TRUTH[2::5, 2:100:5][1::2, ::3]
    sparse_depth[0, 0], sparse_depth[2, :3] = 50, (np.nan, np.inf, -1)
    fitted = fit_known_distances(MISCALIBRATED, sparse_depth=sparse_depth)
    np.testing.assert_allclose(fitted.depth[5:], TRUTH[5:], rtol=0.03)
    assert fitted.known_fit.point_count == 28
    assert "Skipped 1 of 29" in caplog.text


def test_known_length_fixes_the_scale():
    # 200 px at a focal length of 500 px span 2 m at a depth of 5 m.
    fitted = fit_known_distances(
        create_prediction_from_depth(np.full((240, 320), 3.0)), lengths=[(100, 20, 100, 220, 2.0)]
    )
    np.testing.assert_allclose(fitted.depth, 5, rtol=1e-5)
    assert (fitted.pinned, fitted.known_fit.length_count) == ("scale", 1)


def test_one_wrong_length_of_three_is_ignored():
    lengths = [(100, 20, 100, 220, 2.0), (0, 0, 100, 0, 1.0), (0, 0, 50, 0, 40.0)]
    np.testing.assert_allclose(
        fit_known_distances(create_prediction_from_depth(np.full((240, 320), 3.0)), lengths=lengths).depth, 5, 1e-5
    )


def test_predictor_applies_distances_per_image():
    first, second = fakes.create_predictor()([fakes.generate_image()] * 2, "A room.", distances=[[(3, 4, 7.0)], None])
    assert (first.depth[4, 3], second.pinned) == (pytest.approx(7), None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"distances": [(50, 2, 30.0)]}, "sky"),
        ({"distances": [(20, 50, 3.0)]}, "outside"),
        ({"distances": [(-1, 20, 3.0)]}, "outside"),
        ({"distances": [(math.nan, 20, 3.0)]}, "outside"),
        ({"distances": [(50, 20, 0.0)]}, "positive"),
        ({"distances": [(50, 20, math.nan)]}, "positive"),
        ({"distances": (50, 20, 3.0)}, "3 numbers"),
        ({"distances": [(10, 20, 1.0), (90, 20, 4.0)]}, "opposite order"),
        ({"lengths": [(10, 20, 10, 20, 1.0)]}, "two different pixels"),
        ({"lengths": [(10, 2, 10, 20, 1.0)]}, "sky"),
        ({"lengths": [(10, 10, 10, 20, -1.0)]}, "positive"),
        ({"lengths": [(10, 10, 1.0)]}, "5 numbers"),
        ({"sparse_depth": (TRUTH * 1000).astype(np.uint16)}, "Convert it to metres"),
        ({"sparse_depth": Y}, "not inverse depth"),
        ({"sparse_depth": TRUTH.T}, "aspect ratio"),
        ({"sparse_depth": np.zeros_like(Y)}, "no positive"),
    ],
)
def test_invalid_input_is_refused(arguments, message):
    with pytest.raises(DepthcalError, match=message):
        fit_known_distances(MISCALIBRATED, **arguments)
