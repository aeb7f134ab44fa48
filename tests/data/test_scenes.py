import numpy as np
import pytest

from depthcal.data import find_splits, load_depth, load_image
from depthcal.demo.renderer import render_view
from depthcal.demo.scenes import render_dataset, render_scene
from depthcal.demo.types import Scene, Solid

GREY = (0.5, 0.5, 0.5)


def render_solids(*solids):
    scene = Scene(list(solids), (0, 1.5, 0), 0, 0, (0, 1, -1), (-5, 5, 0, 10), None, tuple)
    return render_view(scene, (41, 61), focal=50)


def test_fronto_parallel_wall_has_constant_depth():
    np.testing.assert_allclose(render_solids(Solid((-9, -9, 2), (9, 9, 3), GREY)).depth, 2, rtol=1e-6)


def test_floor_depth_matches_pinhole_model_and_sky_depth_is_zero():
    depth = render_solids(Solid((-99, -1, -5), (99, 0, 99), GREY)).depth
    assert not depth[:21].any()
    np.testing.assert_allclose(depth[21:], np.tile(1.5 * 50 / np.arange(1, 21)[:, None], 61), rtol=1e-5)


def test_occluded_objects_are_excluded_from_captions():
    rendering = render_solids(
        Solid((-1, 0.5, 3), (1, 2.5, 5), GREY, round=True, name="ball"), Solid((0, 1, 8), (1, 2, 9), GREY, name="box")
    )
    assert rendering.depth[20, 30] == pytest.approx(3)
    assert (rendering.depth > 0).sum() == pytest.approx(np.pi * 50**2 / 15, rel=0.03)
    assert rendering.captions == ("ball",)


@pytest.mark.parametrize(
    ("kind", "small", "large"), [("rooms", "tiny|small", "large|huge"), ("streets", "narrow|small", "wide")]
)
def test_caption_size_phrases_match_scene_depth(kind, small, large):
    scenes = [render_scene(kind, seed, (24, 32)) for seed in range(20)]
    near, far = (
        [s.depth.max() for s in scenes if any(word in s.captions[0] for word in words.split("|"))]
        for words in (small, large)
    )
    assert max(near) < min(far)


@pytest.mark.parametrize(("kind", "scale"), [("rooms", 1000), ("streets", 256)])
def test_rendered_directory_loads_as_custom_dataset(tmp_path, kind, scale):
    train, test = find_splits(kind, render_dataset(tmp_path, kind, 3, 2, (30, 40), seed=4))
    assert (len(train.frames), len(test.frames), test.depth_scale) == (3, 2, scale)
    frame, scene = test.frames[1], render_scene(kind, [4, 1, 1], (30, 40))
    np.testing.assert_array_equal(load_image(test, frame), scene.pixels)
    np.testing.assert_allclose(load_depth(test, frame).values / scale, scene.depth, atol=0.501 / scale)
    assert (scene.depth > 0).all() == (kind == "rooms")
    assert frame.captions == scene.captions and len(set(frame.captions)) == 3 and frame.camera
