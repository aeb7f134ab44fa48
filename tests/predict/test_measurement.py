"""Distances and lengths between pixels."""

import math
from dataclasses import replace

import numpy as np
import pytest

from depthcal.errors import DepthcalError
from tests.predict.fakes import create_prediction_from_depth

DEPTH = np.full((401, 801), 4.0)
DEPTH[:, 600:], DEPTH[:10] = 10, np.inf
PREDICTION = replace(create_prediction_from_depth(DEPTH), spread=(0.1, 0.0, 0.0))
"""Focal length 500 px, principal point (400, 200)."""


def test_distance_is_measured_along_the_ray():
    expected = 5, 5 * math.exp(-0.1), 5 * math.exp(0.1)  # x = -3 m, z = 4 m
    assert PREDICTION.measure_distance((25, 200)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [((100, 50), (100, 300), 2), ((400, 200), (800, 200), 10), ((100, 50), (100, 50), 0)],
)
def test_length_is_euclidean_and_symmetric(start, end, expected):
    measurement = PREDICTION.measure_length(start, end)
    assert measurement.metres == pytest.approx(expected)
    assert measurement.lower <= measurement.metres <= measurement.upper
    assert PREDICTION.measure_length(end, start) == pytest.approx(measurement)


def test_length_interval_grows_with_spread_and_contains_the_scale_error():
    half_widths = []
    for depth_half_width in (0.0, 0.1, 0.5, 1.5):
        measurement = replace(PREDICTION, spread=(depth_half_width, 0.0, 0.0)).measure_length((100, 50), (100, 300))
        half_widths.append(math.log(measurement.upper / measurement.metres))
        assert half_widths[-1] >= depth_half_width
    assert half_widths[0] == 0
    assert half_widths == sorted(half_widths)


def test_rescaling_multiplies_the_length_and_its_interval():
    prediction = create_prediction_from_depth(DEPTH)
    expected = np.multiply(prediction.measure_length((100, 50), (700, 300)), 3)
    assert prediction.scale_depth(3).measure_length((100, 50), (700, 300)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("pixel", "message"), [((5, 5), "sky"), ((801, 50), "outside"), ((1, 2, 3), "2 numbers")])
def test_invalid_pixel_is_refused(pixel, message):
    with pytest.raises(DepthcalError, match=message):
        PREDICTION.measure_length((100, 50), pixel)
