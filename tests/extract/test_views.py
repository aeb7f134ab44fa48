"""Cached views match their crops, and do not affect the frames."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from depthcal.extract import ExtractConfig, extract
from depthcal.extract.config import get_default_view_count
from depthcal.store import Cache
from tests.extract.helpers import count_new_rows, generate_frame, write_frame
from tests.store.helpers import open_splits, read_split


def test_each_view_has_the_outputs_and_ground_truth_of_its_crop(reference):
    views = open_splits(reference.cache)["train views"]
    assert views.parent_indices.tolist() == list(range(20))
    assert {views.get_view(i).flipped for i in range(20)} == {False, True}
    for i in range(20):
        (image, depth), view = generate_frame(i), views.get_view(i)
        top, bottom, left, right = view.box
        crop, depth = image[top:bottom, left:right], depth[top:bottom, left:right]
        y, values, per_metre = views.read_training_pixels(i)
        np.testing.assert_array_equal(y, crop[..., 0].ravel() / 64)
        np.testing.assert_array_equal(values, depth.ravel())
        np.testing.assert_allclose(views.oracle[i], np.polyfit(y.astype(float), per_metre / values, 1), rtol=1e-6)
        crop = np.fliplr(crop) if view.flipped else crop
        np.testing.assert_array_equal(views.read_image(i), crop)
        np.testing.assert_allclose(views.read_features("pyramid")[i], crop[:, :3].mean(0).ravel(), rtol=1e-5)
        assert views.read_features("aspect")[i, 0] == pytest.approx(depth.shape[1] / depth.shape[0])
        assert views.relative_focals[i] == pytest.approx(40 / min(depth.shape))
        assert views.get_camera(i).cx == (right - 1 - 23.5 if view.flipped else 23.5 - left)


def test_raising_the_count_reuses_views_and_leaves_frames_unchanged(cached_config, reference, expected):
    digest = open_splits(reference.cache)["train"].digest
    assert count_new_rows(cached_config, views=3) == (0, 40, 0)
    splits = open_splits(cached_config.cache)
    assert set(splits) == {"train", "test", "train views"} and splits["train"].digest == digest
    assert len(Cache(cached_config.cache).list_entries()) == 2
    views = splits["train views"]
    assert views.parent_indices.tolist() == np.repeat(range(20), 3).tolist()
    assert views.digest not in (digest, open_splits(reference.cache)["train views"].digest)
    np.testing.assert_array_equal(views.read_sketches()[:, ::3], expected["train views"]["sketches"])
    assert len({views.get_view(i) for i in range(3)}) == 3

    whole, parts = read_split(views), [read_split(part) for part in views.iterate_parts(7)]
    for name in "images", "groups", "image_hashes", "captions":
        assert whole[name] == [expected["train"][name][i] for i in views.parent_indices]
    np.testing.assert_array_equal(
        whole["embeddings"], expected["train"]["embeddings"].reshape(20, -1).repeat(3, 0).reshape(-1, 8)
    )
    for name in "images", "oracle", "embeddings", "y":
        np.testing.assert_array_equal(np.concatenate([part[name] for part in parts]), whole[name])

    assert count_new_rows(cached_config, views=0) == (0, 0, 0)
    splits = open_splits(cached_config.cache)
    assert set(splits) == {"train", "test"} and splits["train"].digest == digest


def test_a_view_does_not_depend_on_names_or_other_frames(config, reference, tmp_path):
    write_frame(tmp_path / "other", "renamed.png", *generate_frame(7))
    extract(replace(config, dataset="other", root=tmp_path / "other"))
    assert open_splits(config.cache)["train views"].get_view(0) == open_splits(reference.cache)["train views"].get_view(
        7
    )


def test_the_default_count_follows_the_training_split(config, monkeypatch):
    counts = 1, 200, 201, 2000, 2001, 10_000, 10_001
    view_counts = [get_default_view_count(count) for count in counts]
    assert view_counts == sorted(view_counts, reverse=True) and view_counts[0] > 0
    monkeypatch.setattr("depthcal.extract.pipeline.get_default_view_count", {20: 2}.get)
    write_frame(config.root, "0000.png", *generate_frame(60), split="val")
    assert count_new_rows(config, views=None, split="train")[1] == 40
    assert count_new_rows(config, views=None, split="val")[1] == 2


@pytest.fixture
def nyu_config(stub_models, tmp_path):
    """One NYU frame with a white border, and a white wall along its top edge. Depth is 9 m outside the mask."""
    (directory := tmp_path / "nyu/sync/scene").mkdir(parents=True)
    image, depth = generate_frame(0, (480, 640))
    image[:30] = image[-6:] = image[:, :7] = image[:, -7:] = 255
    depth = np.pad(depth[45:472, 43:608], ((45, 8), (43, 32)), constant_values=9000)
    Image.fromarray(image).save(directory / "rgb_00000.png")
    Image.fromarray(depth).save(directory / "sync_depth_00000.png")
    (tmp_path / "nyu/train.txt").write_text("scene/rgb_00000.png scene/sync_depth_00000.png 518.8579\n")
    options = {"backbone": "stub", "text_encoder": "stub", "cache": tmp_path / "cache", "manifests": tmp_path}
    return ExtractConfig("nyu", tmp_path / "nyu", "train", caption="A room.", device="cpu", **options)


def test_views_exclude_the_border_and_respect_the_training_mask(nyu_config):
    extract(replace(nyu_config, views=16))
    views = open_splits(nyu_config.cache)["train views"]
    boxes = np.array([views.get_view(i).box for i in range(16)])
    assert (boxes[:, ::2].min(0) >= [6, 7]).all() and (boxes[:, 1::2].max(0) <= [474, 633]).all()
    assert boxes[:, 0].min() < 45 and views.read_sketches()[1].max() < 9
    for i, (y_mean, metres_mean) in enumerate((views.read_sketches()[:2] * views.read_sketches()[2]).sum(2).T):
        y, depth, _ = views.read_training_pixels(i)
        assert len(y) == views.valid_pixels[i] == 4096 and 0 < depth.min() <= depth.max() < 9000
        assert (y.mean(dtype=float), depth.mean() / 1000) == pytest.approx((y_mean, metres_mean), rel=0.02)


def test_a_preset_sets_the_preprocessing_and_disables_views(nyu_config):
    result = extract(replace(nyu_config, preset="paper-depth-anything"))
    assert result.backbone.settings == {"size": [434, 560], "keep_border": True}
    assert result.new_views == 0 and "--views 0" in Cache(result.cache).list_entries()[0].format_command("cache")
