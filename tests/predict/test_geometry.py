"""Cameras, the out-of-range mask and point clouds."""

import math

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from plyfile import PlyData
from scipy.ndimage import gaussian_filter

from depthcal.data.image_io import Photo
from depthcal.errors import DepthcalError
from depthcal.predict import Outputs, point_cloud, save
from tests.predict import fakes
from tests.predict.fakes import create_prediction, create_prediction_from_depth, generate_image


def test_focal_in_millimetres_is_refused():
    with pytest.raises(DepthcalError, match="179-degree"):
        fakes.create_predictor()(Photo(np.zeros((4000, 6000, 3), np.uint8)), "A wall.", focal=18)


TRANSPOSED_MATRIX = [[60, 0, 0], [0, 60, 0], [32, 24, 1]]


@pytest.mark.parametrize(
    "focal", [math.nan, -500, "wide", (60, 60), (60, 2, 32, 24), (60, 60, 320, 240), np.eye(3), TRANSPOSED_MATRIX]
)
def test_impossible_cameras_are_refused(focal):
    with pytest.raises(DepthcalError, match="pixels"):
        fakes.create_predictor()(generate_image(), "A wall.", focal=focal)


@pytest.mark.parametrize(("tag", "focal", "source"), [(26, 757, "exif"), (0, 945, "guess"), (None, 945, "guess")])
def test_focal_comes_from_exif_or_is_estimated(tmp_path, tag, focal, source):
    exif = Image.Exif()
    if tag is not None:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = tag
    Image.new("RGB", (1008, 756), "red").save(tmp_path / "a.jpg", exif=exif)
    predictor = fakes.create_predictor(assumed_focal=1.25)
    camera = predictor(tmp_path / "a.jpg", "A wall.").camera
    assert (camera.fx, camera.fy, camera.source) == (pytest.approx(focal, abs=1), pytest.approx(focal, abs=1), source)
    assert predictor.calls.focals == [pytest.approx(3029 / 3024 if tag else math.nan, abs=1e-3, nan_ok=True)]


def test_default_focal_is_the_short_side_if_heads_give_no_estimate():
    camera = fakes.create_predictor(assumed_focal=math.nan)(generate_image(), "A wall.").camera
    assert (camera.fx, camera.fy, camera.cx, camera.cy, camera.source) == (48, 48, 31.5, 23.5, "guess")


def test_unknown_focal_is_reported_as_estimated():
    prediction = fakes.create_predictor()(generate_image(), "A wall.")
    assert (prediction.camera.source, prediction.focal_used) == ("guess", False)
    assert "estimated" in prediction.camera.detail


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_camera_matrix_equals_four_intrinsics(convert):
    predictor, matrix = fakes.create_predictor(), convert([[80.0, 0, 10], [0, 60, 20], [0, 0, 1]])
    expected = predictor(generate_image(), "A wall.", focal=(80, 60, 10, 20)).camera
    assert predictor(generate_image(), "A wall.", focal=matrix).camera == expected


@pytest.mark.parametrize("uses_focal", [True, False])
def test_unused_focal_is_logged_once(caplog, uses_focal):
    predictions = fakes.create_predictor(uses_focal=uses_focal)(
        [generate_image(), generate_image()], "A wall.", focal=(60, 60, 32, 24)
    )
    assert [prediction.focal_used for prediction in predictions] == [uses_focal] * 2
    assert caplog.text.count("do not use the focal length") == (not uses_focal)


def test_uncertain_exif_focal_widens_the_interval_in_quadrature():
    pixels = np.full((48, 64, 3), 204, np.uint8)  # 2 m, where the half-width is 0.165
    prediction = fakes.create_predictor()(Photo(pixels, 60.0, focal_uncertainty=0.2), "A wall.")
    np.testing.assert_allclose(prediction.bounds()[1], 2 * math.exp(math.hypot(0.165, 1.645 * 0.2)), rtol=1e-4)


def test_letterboxed_photo_equals_its_content_and_has_no_depth_on_the_bars():
    predictor, content = fakes.create_predictor(), generate_image()
    letterboxed = Photo(np.pad(content, ((10, 20), (0, 0), (0, 0))), 60.0, content_box=(0, 10, 64, 58))
    prediction, expected = predictor([letterboxed, Photo(content, 60.0)], "A wall.")
    assert predictor.calls.focals == [60 / 48] * 2
    np.testing.assert_array_equal(prediction.depth[10:58], expected.depth)
    np.testing.assert_array_equal(prediction.out_of_range.all(axis=1), [True] * 10 + [False] * 48 + [True] * 20)
    assert np.isnan(prediction.depth[:10]).all()
    assert prediction.measure_length((5, 15), (50, 50)) == expected.measure_length((5, 5), (50, 40))
    assert len(point_cloud(prediction)) > 0
    assert np.isfinite(point_cloud(prediction)["z"]).all()


def test_close_up_keeps_its_background_and_masks_the_sky():
    depth = np.full((40, 40), 0.05)
    depth[:10], depth[:5] = 15, np.inf  # the background's Y is 0.4% of the mean
    np.testing.assert_array_equal(
        create_prediction_from_depth(depth, trusted_range=(0.01, 80)).out_of_range, np.isinf(depth)
    )


def test_near_zero_y_is_sky_in_a_street_even_if_beta_makes_it_near():
    y = np.full((40, 40), 1.0)
    y[:10] = 0.005
    np.testing.assert_array_equal(create_prediction(y, alpha=0.1, beta=0.2).out_of_range, y < 1)


def test_given_intrinsics_are_passed_to_heads_and_point_cloud():
    predictor = fakes.create_predictor()
    points = point_cloud(predictor(np.full((48, 64, 3), 204, np.uint8), "A wall.", focal=(80, 60, 10, 20)))
    assert predictor.calls.focals == [60 / 48]
    assert tuple(points[0])[:3] == pytest.approx((-10 / 80 * 2, -20 / 60 * 2, 2))


def test_fronto_parallel_plane_has_constant_z():
    prediction = create_prediction(np.full((480, 640), 3.0), alpha=0.1, beta=0.2)
    points = point_cloud(prediction)
    np.testing.assert_allclose(prediction.depth, 2, rtol=1e-6)
    np.testing.assert_allclose(points["z"], 2, rtol=1e-6)
    assert len(points) == 480 * 640
    assert (np.ptp(points["x"]), np.ptp(points["y"])) == pytest.approx((639 * 2 / 500, 479 * 2 / 500))


@pytest.mark.parametrize("blur", [0, 1, 3])
def test_flying_pixels_are_removed_at_a_blurred_edge(blur):
    y = np.full((480, 640), 1 / 4)
    y[140:340, 220:420] = 1
    z = point_cloud(create_prediction(gaussian_filter(y, blur)))["z"]
    assert ((z > 1.15) & (z < 3.7)).sum() < 20
    assert len(z) > 0.95 * y.size


@pytest.mark.parametrize("camera_height", [0.5, 1.6])
def test_ground_plane_is_kept_up_to_80_metres(camera_height):
    rows = np.arange(480) - 239.5
    y = np.tile(np.maximum(rows / (500 * camera_height), 1 / 80)[:, None], (1, 640))
    points = point_cloud(create_prediction(y))
    floor = points[points["z"] < 79]
    assert len(floor) == (y > 1 / 79).sum()
    np.testing.assert_allclose(floor["y"], camera_height, rtol=1e-4)


@pytest.mark.integration
def test_12_megapixel_cloud_is_subsampled_and_read_by_plyfile(tmp_path):
    image = np.zeros((3024, 4032, 3), np.uint8)
    image[:, :2016, 0] = image[:, 2016:, 2] = 255
    save(
        create_prediction(np.full((3024, 4032), 0.5, np.float32), image=image, focal=3029),
        tmp_path / "a",
        Outputs(ply=True),
    )
    ply = PlyData.read(tmp_path / "a.ply")
    points = ply["vertex"].data
    assert not ply.text
    assert 1_000_000 < len(points) <= 2_000_000
    assert set(points[points["x"] < 0][["red", "green", "blue"]][::97].tolist()) == {(255, 0, 0)}
    assert set(points[points["x"] > 0][["red", "green", "blue"]][::97].tolist()) == {(0, 0, 255)}
    assert np.ptp(points["x"]) == pytest.approx(4032 * 2 / 3029, rel=0.01)
    assert max(Image.open(tmp_path / "a.preview.jpg").size) <= 1600
