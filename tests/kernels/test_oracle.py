"""The per-image fits against NumPy's least squares and median."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from depthcal.calibration.oracle import fit_median, fit_oracle
from tests.kernels.images import DTYPES, build_image_strategy, create_image


def select_valid(y, depth):
    return y[depth > 0].astype(np.float64), depth[depth > 0].astype(np.float64) / 1000


def check_median(y, depth):
    alpha, beta = fit_median(y, depth, 1000)
    y, metres = select_valid(y, depth)
    expected = np.median(1 / np.maximum(y, 1e-6)) / np.median(metres) if len(y) else np.nan
    assert (alpha, beta) == pytest.approx((expected, 0), rel=1e-12, nan_ok=True)


@given(build_image_strategy(3000))
def test_oracle_is_the_least_squares_fit(pixels):
    actual = fit_oracle(*pixels, 1000)
    y, metres = select_valid(*pixels)
    if not len(y):
        assert np.isnan(actual).all()
    elif y.var() > 1e-6:
        assert actual == pytest.approx(np.polyfit(y, 1 / metres, 1), rel=1e-8, abs=1e-10)


def test_oracle_recovers_a_known_calibration_unclamped():
    y = np.linspace(1, 9, 500).astype(np.float16)
    depth = (1 / (0.3 * y.astype(np.float64) - 0.2)).astype(np.float32)
    assert fit_oracle(y, depth, 1) == pytest.approx((0.3, -0.2), rel=1e-6)


@pytest.mark.parametrize("size", [1, 2, 300_001])
@pytest.mark.parametrize("dtypes", DTYPES[::3])
def test_constant_y_gives_zero_alpha(size, dtypes):
    depth = create_image(0, size, 1, dtypes)[1]
    alpha, beta = fit_oracle(np.full(size, 3333.3, dtypes[0]), depth, 1000)
    assert alpha == 0
    assert beta == pytest.approx(np.mean(1000 / depth.astype(np.float64)), rel=1e-12)


def test_variance_below_epsilon_is_clamped_without_cancellation():
    # Var = 2^-24 and Cov = 2^-14, on a Y whose square is 10^7.
    y, depth = np.float32([3000, 3000 + 2**-11] * 1000), np.float32([2, 1] * 1000)
    alpha = 2**-14 / 1e-6
    assert fit_oracle(y, depth, 1) == pytest.approx((alpha, 0.75 - alpha * (3000 + 2**-12)), rel=1e-12)


@pytest.mark.parametrize("fit", [fit_oracle, fit_median])
def test_pixels_without_ground_truth_are_ignored(fit):
    y, depth = create_image(0, 1000, 0.5)
    expected = fit(y[depth > 0], depth[depth > 0], 1000)
    y[depth == 0] = np.nan
    assert fit(y, depth, 1000) == pytest.approx(expected, rel=1e-12)
    with pytest.raises(ValueError, match="same shape"):
        fit(y, depth[1:], 1000)


@given(build_image_strategy(3000))
def test_median_is_exact(pixels):
    check_median(*pixels)


@given(st.data(), st.integers(1, 6))
def test_median_is_exact_for_ties_negatives_and_extremes(data, size):
    y = data.draw(arrays(np.float16, size, elements={"allow_nan": False, "allow_infinity": False}))
    check_median(y, data.draw(arrays(np.uint16, size)))
