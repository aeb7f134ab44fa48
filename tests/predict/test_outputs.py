import json

import numpy as np
import pytest
from PIL import Image

from depthcal import visualization
from depthcal.predict import Outputs, point_cloud, save
from tests.predict.fakes import create_prediction, create_prediction_from_depth

RAMP = np.tile(np.linspace(1, 3, 320), (240, 1))


def test_depth_round_trips_through_npy_exactly_and_through_png_within_half_a_step(tmp_path):
    prediction = create_prediction_from_depth(RAMP)
    save(prediction, tmp_path / "a.b", Outputs(png=True))
    metres = np.load(tmp_path / "a.b.npy")
    assert metres.dtype == np.float32
    np.testing.assert_array_equal(metres, prediction.depth)
    np.testing.assert_allclose(metres, RAMP, rtol=1e-6)

    sidecar = json.loads((tmp_path / "a.b.json").read_text())
    png = Image.open(tmp_path / sidecar["files"]["png"])
    assert (png.mode, sidecar["png_units_per_metre"]) == ("I;16", 1000)
    assert np.abs(np.asarray(png) / 1000 - RAMP).max() <= 0.000501
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "a.b.depth.png",
        "a.b.json",
        "a.b.npy",
        "a.b.preview.jpg",
    ]


@pytest.mark.parametrize(("far", "scale"), [(65.0, 1000), (80.0, 256), (200.0, 256), (600.0, 100)])
def test_far_pixels_get_a_coarser_png_scale_and_never_wrap(tmp_path, far, scale):
    depth = np.full((32, 32), 20.0)
    depth[0, 0] = far
    sidecar = save(create_prediction_from_depth(depth, trusted_range=(0.1, 1e4)), tmp_path / "a", Outputs(png=True))
    assert sidecar["png_units_per_metre"] == scale
    assert np.asarray(Image.open(tmp_path / "a.depth.png"))[0, 0] / scale == pytest.approx(far, abs=0.5 / scale)


@pytest.mark.parametrize(("beta", "sky_metres"), [(0.2, 5.0), (-0.05, 1e6)])
def test_sky_follows_equation_2_but_is_masked_in_the_other_outputs(tmp_path, beta, sky_metres):
    y = np.ones((90, 120))
    y[:30] = 0
    prediction = create_prediction(y, alpha=0.5, beta=beta)
    sidecar = save(prediction, tmp_path / "a", Outputs(png=True))

    np.testing.assert_allclose(np.load(tmp_path / "a.npy")[:30], sky_metres, rtol=1e-6)
    assert sidecar["flags"]["out_of_range_share"] == pytest.approx(1 / 3)
    assert sidecar["median_depth"] == pytest.approx(1 / (0.5 + beta))
    np.testing.assert_array_equal(Image.open(tmp_path / "a.mask.png"), y == 0)
    np.testing.assert_array_equal(np.asarray(Image.open(tmp_path / "a.depth.png")) == 0, y == 0)
    np.testing.assert_allclose(
        np.asarray(Image.open(tmp_path / "a.preview.jpg"))[10, 60], visualization.NO_DEPTH, atol=3
    )
    points = point_cloud(prediction)
    assert len(points) >= 59 * 120
    np.testing.assert_allclose(points["z"], 1 / (0.5 + beta), rtol=1e-6)


def test_rerun_with_all_pixels_in_range_removes_the_mask(tmp_path):
    save(create_prediction_from_depth(RAMP, trusted_range=(0.5, 2)), tmp_path / "a")
    np.testing.assert_array_equal(Image.open(tmp_path / "a.mask.png"), RAMP > 2)
    save(create_prediction_from_depth(RAMP), tmp_path / "a")
    assert not (tmp_path / "a.mask.png").exists()


def test_image_with_no_pixel_in_range_gives_valid_files(tmp_path):
    save(create_prediction(np.zeros((32, 32))), tmp_path / "a", Outputs(bounds=True, png=True, ply=True))
    sidecar = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    assert (sidecar["median_depth"], sidecar["flags"]["out_of_range_share"]) == (None, 1)
    assert b"element vertex 0\n" in (tmp_path / "a.ply").read_bytes()


def test_bounds_follow_the_formula_in_the_sidecar(tmp_path):
    sidecar = save(create_prediction_from_depth(RAMP), tmp_path / "a", Outputs(bounds=True))
    a, b, c = sidecar["bounds"]["spread"]
    half_width = a + b * RAMP + c / RAMP
    np.testing.assert_allclose(np.load(tmp_path / "a.near.npy"), RAMP * np.exp(-half_width), rtol=1e-5)
    np.testing.assert_allclose(np.load(tmp_path / "a.far.npy"), RAMP * np.exp(half_width), rtol=1e-5)
    assert sidecar["bounds"]["far"] == pytest.approx(2 * np.exp(a + 2 * b + c / 2), rel=0.01)


def test_legend_colours_match_the_depth_colours():
    depth = np.tile(np.geomspace(2, 50, 600), (100, 1))
    preview = np.asarray(visualization.render_preview(depth, (2.0, 50.0))).astype(int)
    image, legend = preview[:100], preview[100:]
    bar = legend[10][(legend[10] != 255).any(axis=1)]
    np.testing.assert_allclose(bar[[0, len(bar) // 2, -1]], image[0, [0, 300, -1]], atol=3)
    assert (np.diff(image[0, ::20] @ [0.299, 0.587, 0.114]) < 0).all(), "farther must always be darker"
    assert (
        np.asarray(visualization.render_legend(600, 2.0, 50.0))
        != np.asarray(visualization.render_legend(600, 4.0, 100.0))
    ).any()


def test_colour_range_ignores_invalid_values_and_outliers_and_is_never_empty():
    depth = RAMP.copy()
    depth[:50], depth[50:60], depth[100, 100] = np.nan, 0, 1e6
    assert visualization.compute_colour_range(depth) == pytest.approx((1.02, 2.98), abs=0.01)
    near, far = visualization.compute_colour_range(np.full((4, 4), 2.0))
    assert near < 2 < far
