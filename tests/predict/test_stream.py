"""Cut detection, temporal smoothing and `Predictor.stream`."""

import itertools

import numpy as np
import pytest
from PIL import Image

from depthcal.errors import DepthcalError
from depthcal.predict.temporal_smoothing import CutDetector, ScaleSmoother, ShotTracker, create_thumbnail
from tests.predict import fakes
from tests.predict.fakes import create_prediction, generate_image

ROOM_DEPTH = np.tile(np.linspace(2, 4, 64), (48, 1))


def smooth_shot(frames):
    """Return the smoothed depth for (image, Y, alpha) frames at 25 frames per second."""
    smoother = ScaleSmoother(1 / 25)
    return np.stack(
        [
            smoother.smooth_scale(create_prediction(y, alpha), create_thumbnail(image)).depth
            for image, y, alpha in frames
        ]
    )


def find_cuts(images):
    detector = CutDetector()
    return [index for index, image in enumerate(images) if detector.detect_cut(create_thumbnail(image))]


def add_noise(image, seed):
    return np.clip(image + np.random.default_rng(seed).normal(0, 1, image.shape), 0, 255).astype(np.uint8)


def zoom_image(image, factor):
    x, y = 32 / factor, 24 / factor
    return np.asarray(Image.fromarray(image).resize((64, 48), box=(32 - x, 24 - y, 32 + x, 24 + y)))


@pytest.mark.parametrize(("alpha_compensates", "tolerance"), [(True, 1e-5), (False, 0.02)])
@pytest.mark.parametrize("pattern", ["flicker", "step"])
def test_static_camera_has_constant_depth_when_the_gain_of_y_changes(pattern, alpha_compensates, tolerance):
    gains = [1.2 if (index % 2 if pattern == "flicker" else index >= 20) else 1.0 for index in range(40)]
    images = [add_noise(generate_image(), seed) for seed in range(40)]
    frames = [
        (x, gain / ROOM_DEPTH, 1 / gain if alpha_compensates else 1) for x, gain in zip(images, gains, strict=True)
    ]
    assert find_cuts(images) == [0]
    np.testing.assert_allclose(smooth_shot(frames) / ROOM_DEPTH, 1, atol=tolerance)


@pytest.mark.parametrize("seconds", [2, 20])
def test_constant_velocity_is_followed_without_lag(seconds):
    depths = np.linspace(4, 2, 25 * seconds)
    frames = [(zoom_image(generate_image(), 4 / z), np.full((48, 64), 1 / z), 1) for z in depths]
    assert find_cuts(frame[0] for frame in frames) == [0]
    np.testing.assert_allclose(smooth_shot(frames)[:, 24, 32], depths, rtol=0.04)


def test_scale_noise_is_reduced_during_motion():
    depths, errors = np.linspace(4, 2, 100), np.exp(np.random.default_rng(0).normal(0, 0.08, 100))
    frames = [
        (zoom_image(generate_image(), 4 / z), np.full((48, 64), 1 / z), e) for z, e in zip(depths, errors, strict=True)
    ]
    assert np.diff(np.log(smooth_shot(frames)[20:, 24, 32])).std() < 0.2 * np.diff(np.log(errors)).std()


def test_fast_pan_is_not_a_cut():
    wide = np.asarray(Image.fromarray(np.hstack([generate_image(6, 8, seed) for seed in range(8)])).resize((1280, 48)))
    assert find_cuts(wide[:, left : left + 64] for left in np.cumsum(range(45))) == [0]


def test_fade_from_black_starts_one_new_shot():
    assert len(find_cuts((generate_image() * gain).astype(np.uint8) for gain in np.linspace(0, 1, 30))) == 2


@pytest.mark.parametrize(("batch_size", "expected_batches"), [(1, [1] * 7), (4, [4, 3])])
def test_cut_resets_the_scale_and_the_caption(batch_size, expected_batches):
    predictor, frames = fakes.create_predictor(), [generate_image()] * 3 + [generate_image(seed=1)] * 4
    predictions = list(predictor.stream(frames, batch_size=batch_size))
    assert [index for index, prediction in enumerate(predictions) if prediction.starts_shot] == [0, 3]
    assert [prediction.caption for prediction in predictions] == ["Scene 1."] * 3 + ["Scene 2."] * 4
    assert predictor.calls.batch_sizes == expected_batches
    np.testing.assert_allclose(
        [each.depth for each in predictions], fakes.compute_expected_depth(np.stack(frames)), rtol=1e-5
    )


def test_stream_smooths_the_scale_and_holds_the_estimated_camera():
    predictor = fakes.create_predictor()
    gains = itertools.cycle([1.0, 1.2])

    def apply_gain(module, arguments, calibration):
        gain = next(gains)
        for name in ("alpha", "beta", "assumed_focal"):
            getattr(calibration, name).mul_(gain)

    predictor.heads.model.register_forward_hook(apply_gain)
    for prediction in predictor.stream([generate_image()] * 6, "A room."):
        np.testing.assert_allclose(prediction.depth, fakes.compute_expected_depth(generate_image()), rtol=0.01)
        assert prediction.camera.fx == 60
    assert prediction.smoothing_factor == pytest.approx(1.2, rel=0.01)


def test_tracker_continues_a_shot_across_calls():
    predictor, tracker = fakes.create_predictor(), ShotTracker(30)
    first, second = (next(predictor.stream([generate_image()], tracker=tracker)) for _ in range(2))
    assert (first.starts_shot, second.starts_shot, second.caption) == (True, False, "Scene 1.")


def test_stream_reads_one_frame_per_result():
    seeds = itertools.count()
    stream = fakes.create_predictor().stream((generate_image(seed=seed) for seed in seeds), "A room.")
    next(stream), next(stream)
    assert next(seeds) == 2


def test_stream_aligns_each_map_and_refuses_too_few():
    stream = fakes.create_predictor().stream(
        [generate_image()] * 2, "A room.", relative_depths=[generate_image()[..., 0]]
    )
    assert next(stream).alignment.source == "relative_depth"
    with pytest.raises(DepthcalError, match="no map for frame 1"):
        next(stream)


def test_invalid_frame_rate_is_refused():
    with pytest.raises(DepthcalError, match="fps"):
        next(fakes.create_predictor().stream([generate_image()], fps=0))
