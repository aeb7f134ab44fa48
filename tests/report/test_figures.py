"""The content of the figures."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from depthcal.data import Depth
from depthcal.data.protocols import EvaluationProtocol
from depthcal.report.charts import Envelopes
from depthcal.report.depth_panels import compute_panel_maps, draw_frame
from depthcal.report.figures import select_example_indices


def create_fake_split(millimetres, image_scale=1):
    """Y is 1 on the left half and 3 on the right. The photo is green."""
    height, width = millimetres.shape
    y = np.tile(np.repeat(np.float16([1, 3]), width // 2), (height, 1))
    return SimpleNamespace(
        read_maps=lambda i: (y, Depth(millimetres, 1000.0)),
        read_image=lambda i: np.full((height, width, 3), (0, 255, 0), np.uint8),
        sizes=np.array([[height, width]]) * image_scale,
        windows=np.array([[0, height, 0, width]]) * image_scale,
    )


def test_downsampling_preserves_sparse_points_and_their_errors():
    depth = np.zeros((400, 600), np.uint16)
    depth[101, 299], depth[303, 451], depth[7, 7] = 5000, 750, 20_000
    maps = compute_panel_maps(
        create_fake_split(depth), 0, EvaluationProtocol("test", 0.001, 10), {"Ours": (0.25, 0.25)}, (40, 60)
    )
    assert np.unique(maps.predictions["Ours"]).tolist() == [1, 2]
    assert np.unique(maps.ground_truth[np.isfinite(maps.ground_truth)]).tolist() == [0.75, 5]
    assert maps.errors["Ours"][maps.ground_truth == 5].tolist() == [3] * 9
    assert maps.errors["Ours"][maps.ground_truth == 0.75].tolist() == [0.25] * 9


def test_dense_low_resolution_ground_truth_is_not_dilated():
    depth = np.full((40, 60), 2000, np.uint16)
    depth[10, 10] = 0
    split, protocol = create_fake_split(depth, image_scale=4), EvaluationProtocol("test", 0.001, 10)
    maps = compute_panel_maps(split, 0, protocol, {"Ours": (0.25, 0.25)}, (40, 60))
    np.testing.assert_array_equal(np.isnan(maps.ground_truth), depth == 0)


@pytest.mark.parametrize("shape", [(48, 64), (30, 120), (200, 20)])
def test_image_is_first_panel(shape):
    calibrations = {"Ours": (0.25, 0.25), "RSA": (0.1, 0.3)}
    data = draw_frame(
        create_fake_split(np.full(shape, 2000, np.uint16)), 0, EvaluationProtocol("test", 0.001, 10), calibrations
    )
    assert Image.open(io.BytesIO(data)).getpixel((100, 100)) == pytest.approx((0, 255, 0), abs=4)


def test_example_indices_are_midpoints_of_thirds():
    assert [select_example_indices(count) for count in (1, 2, 3, 654)] == [[0], [0, 1], [0, 1, 2], [109, 327, 545]]


def test_oracle_coverage_counts_oracles_inside_envelope():
    mu, oracle = np.zeros((2, 2)), np.array([[0.5, -3], [-1.5, 2.5]])
    assert Envelopes(mu, mu, np.array([[1, 2], [1, 2]]), oracle).oracle_coverage.tolist() == [0.5, 0]
