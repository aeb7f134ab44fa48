"""Metric depth for another model's relative depth."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from depthcal.data.image_io import Photo
from depthcal.errors import DepthcalError
from depthcal.predict import align_relative_depth
from depthcal.utils.model_id import ModelId
from tests.predict import fakes
from tests.predict.fakes import create_prediction


def create_inverse_depth(seed):
    """A floor with boxes on it, (120, 160)."""
    rng = np.random.default_rng(seed)
    inverse_depth = np.tile(np.linspace(0.15, 0.5, 120)[:, None], (1, 160))
    for top, left in rng.integers((25, 0), (90, 130), (6, 2)):
        inverse_depth[top : top + 30, left : left + 30] = rng.uniform(0.4, 0.8)
    return inverse_depth


TRUTH = create_inverse_depth(0)
BLURRED = create_prediction(gaussian_filter(TRUTH, 2))


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (5000, -4000), (0.1, 30)])
def test_map_at_any_scale_and_shift_restores_sharp_metric_depth(scale, shift):
    aligned = align_relative_depth(BLURRED, scale * TRUTH + shift)
    np.testing.assert_allclose(aligned.depth, 1 / TRUTH, rtol=0.005)
    assert aligned.alignment.scale == pytest.approx(1 / scale, rel=0.005)
    assert not aligned.out_of_range.any()


@pytest.mark.parametrize("size", [(80, 60), (640, 480), (96, 96)])
@pytest.mark.parametrize("convert", [np.asarray, lambda image: torch.tensor(np.array(image))[None]])
def test_map_of_any_resolution_is_resized_to_the_image(size, convert):
    aligned = align_relative_depth(BLURRED, convert(Image.fromarray(TRUTH.astype(np.float32)).resize(size)))
    assert aligned.depth.shape == TRUTH.shape
    assert np.median(np.abs(aligned.depth * TRUTH - 1)) < 0.01


def test_fit_ignores_a_region_where_the_prediction_is_wrong():
    y = TRUTH.copy()
    y[:, :35] *= 3
    np.testing.assert_allclose(align_relative_depth(create_prediction(y), 7 * TRUTH + 2).depth, 1 / TRUTH, rtol=1e-3)


def test_missing_pixels_keep_the_prediction_and_the_input_is_not_modified():
    relative_depth = TRUTH.astype(np.float32)
    relative_depth[:20], relative_depth[50, 50] = np.nan, np.inf
    aligned = align_relative_depth(BLURRED, relative_depth)
    is_missing = ~np.isfinite(relative_depth)
    assert is_missing.sum() == 20 * 160 + 1
    np.testing.assert_allclose(aligned.depth[is_missing], BLURRED.depth[is_missing], rtol=1e-5)


def test_sky_is_excluded_from_the_fit_and_takes_the_outline_of_the_map():
    sharp, coarse = TRUTH.copy(), TRUTH.copy()
    sharp[:20], coarse[:17] = 0, 0
    sharp[5:20, 80] = 0.3  # a pole that the coarse prediction misses
    aligned = align_relative_depth(create_prediction(coarse, beta=0.1), 4 * sharp + 9)
    np.testing.assert_array_equal(aligned.out_of_range, sharp == 0)
    np.testing.assert_allclose(aligned.depth[20:], 1 / (TRUTH[20:] + 0.1), rtol=1e-3)


def test_letterbox_bars_have_no_depth_after_alignment():
    content = np.repeat((TRUTH * 255).astype(np.uint8)[..., None], 3, axis=2)
    photo = Photo(np.pad(content, ((20, 20), (0, 0), (0, 0))), content_box=(0, 20, 160, 140))
    aligned = fakes.create_predictor()(
        photo, "A room.", relative_depth=np.pad(TRUTH, ((20, 20), (0, 0)), constant_values=9)
    )
    assert np.isnan(aligned.depth[:20]).all()
    np.testing.assert_allclose(aligned.depth[20:140], fakes.compute_expected_depth(content), rtol=0.02)


@pytest.mark.parametrize(
    ("relative_depth", "message"),
    [
        (1 / TRUTH, "increases with distance"),
        (-TRUTH, "increases with distance"),
        (TRUTH[:, ::-1], "mirrored"),
        (TRUTH[::-1], "upside down"),
        (TRUTH.T, "EXIF rotation"),
        (create_inverse_depth(1), "does not match"),
        (np.random.default_rng(0).random((120, 160)), "does not match"),
        (np.ones((120, 160)), "constant"),
        (np.full((120, 160), np.nan), "not finite"),
        (np.zeros((120, 160, 3), np.uint8), "one numeric channel"),
    ],
)
def test_invalid_map_is_refused(relative_depth, message):
    with pytest.raises(DepthcalError, match=message):
        align_relative_depth(BLURRED, relative_depth)


def test_disagreeing_backbone_is_logged_and_not_refused(caplog):
    aligned = align_relative_depth(BLURRED, create_inverse_depth(1), backbone="other")
    assert aligned.alpha > 0
    assert "other disagrees" in caplog.text


def test_relative_backbone_gives_the_shape_and_heads_give_the_scale():
    predictor, image = fakes.create_predictor(), fakes.generate_image()

    def run(images):
        return SimpleNamespace(y=torch.tensor(np.stack(images)[..., 0]) * 3.0 + 11)

    predictor.relative_backbone = SimpleNamespace(id=ModelId("other", "1"), run=run)
    prediction = predictor(image, "A room.")
    assert (prediction.alignment.source, prediction.alpha) == ("other", pytest.approx(0.5 / 255 / 3, rel=1e-3))
    np.testing.assert_allclose(prediction.depth, fakes.compute_expected_depth(image), rtol=1e-3)


def test_heads_trained_on_external_maps_require_one_and_match_its_moments():
    predictor, image = fakes.create_predictor(), fakes.generate_image()
    predictor.relative_depth_name = "marigold"
    with pytest.raises(DepthcalError, match="marigold"):
        predictor(image, "A room.")
    y = image[..., 0] / 255
    relative_depth = y**2
    expected_y = (relative_depth - relative_depth.mean()) / relative_depth.std() * y.std() + y.mean()
    prediction = predictor(image, "A room.", relative_depth=relative_depth)
    np.testing.assert_allclose(prediction.depth, 1 / (0.5 * expected_y + 0.1), rtol=1e-4)
