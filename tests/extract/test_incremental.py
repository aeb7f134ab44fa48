"""Every change is detected, and only the affected rows are computed."""

import os
import shlex
from dataclasses import replace

import numpy as np
import pytest

from depthcal.errors import DepthcalError
from depthcal.extract import extract, sources
from depthcal.store import Cache, verify_cache
from tests.extract.helpers import (
    count_new_rows,
    edit_captions,
    edit_png,
    generate_frame,
    get_frame_path,
    run_cli,
    write_frame,
)
from tests.extract.stubs import StubTextEncoder
from tests.store.helpers import assert_cache_equal, open_splits, read_split


def get_change_time(config):
    return open_splits(config.cache)["train"].entry.ground_truth_changed


def test_moved_data_is_hashed_once_and_not_computed(cached_config, reference, monkeypatch):
    assert count_new_rows(cached_config) == (0, 0, 0)
    split = open_splits(cached_config.cache)["train"]
    assert split.root == cached_config.root and split.digest == open_splits(reference.cache)["train"].digest
    monkeypatch.setattr(sources, "hash_file", lambda path: pytest.fail(f"{path} was hashed again"))
    assert count_new_rows(cached_config) == (0, 0, 0)
    assert open_splits(cached_config.cache)["train"].entry.written == split.entry.written


def test_only_an_added_frame_is_computed(cached_config, expected):
    image, depth = generate_frame(50)
    write_frame(cached_config.root, "0004a.png", image, depth, ["A new room."])
    assert count_new_rows(cached_config) == (1, 1, 1)
    actual = read_split(open_splits(cached_config.cache)["train"])
    index = actual["images"].index("train/rgb/0004a.png")
    assert 0 < index < 20 and (actual["depth"][index] == depth).all()
    np.testing.assert_array_equal(np.delete(actual["y"], index, 0), expected["train"]["y"])
    assert get_change_time(cached_config) == 0


def test_removing_a_frame_computes_nothing(cached_config, expected):
    for directory in "rgb", "depth":
        get_frame_path(cached_config, 0, directory=directory).unlink()
    assert count_new_rows(cached_config) == (0, 0, 0)
    for name in "train", "train views":
        np.testing.assert_array_equal(open_splits(cached_config.cache)[name].oracle, expected[name]["oracle"][1:])


@pytest.mark.parametrize(("directory", "array"), [("rgb", "y"), ("depth", "depth")])
def test_a_changed_file_is_detected_despite_its_old_mtime(cached_config, expected, directory, array):
    extract(cached_config)
    digest, path = (
        open_splits(cached_config.cache)["train"].digest,
        get_frame_path(cached_config, 9, "train", directory),
    )
    before = path.stat()
    edit_png(path, lambda values: values // 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert count_new_rows(cached_config) == (1, 1, 0)
    split = open_splits(cached_config.cache)["train"]
    differs = np.any(np.array(read_split(split)[array]) != expected["train"][array], axis=(1, 2))
    assert np.flatnonzero(differs).tolist() == [9] and split.digest != digest
    assert get_change_time(cached_config) == 0  # one frame does not invalidate heads


def test_captions_focal_length_and_text_encoder_do_not_run_the_backbone(cached_config):
    edit_captions(cached_config.root, lambda known: known["train/rgb/0005.png"].insert(0, "A new caption."))
    assert count_new_rows(cached_config, focal=50) == (0, 0, 1)
    for name in "train", "train views":
        split = open_splits(cached_config.cache)[name]
        assert split.read_captions(5)[0] == "A new caption." and (split.focals == 50).all()
    assert count_new_rows(cached_config, text_encoder="other") == (0, 0, 26)
    assert len(Cache(cached_config.cache).list_entries()) == 4 and not verify_cache(cached_config.cache).errors


def test_a_new_depth_scale_is_extracted_and_recorded_as_changed_ground_truth(cached_config, expected, caplog):
    config = replace(cached_config, split="train", depth_scale=500)
    assert count_new_rows(config) == (20, 20, 0)
    for name in "train", "train views":
        np.testing.assert_allclose(open_splits(config.cache)[name].oracle, expected[name]["oracle"] / 2, rtol=1e-9)
    assert (change_time := get_change_time(config)) > 0 and "ground truth" in caplog.text
    write_frame(config.root, "new.png", *generate_frame(50))
    extract(config)
    assert get_change_time(config) == change_time


@pytest.mark.parametrize("overrides", [{"backbone": "other"}, {"text_encoder": "other"}])
@pytest.mark.parametrize(("depth_scale", "is_changed"), [(500, True), (1000, False)])
def test_ground_truth_is_compared_across_models(cached_config, overrides, depth_scale, is_changed):
    extract(replace(cached_config, split="train", views=0, depth_scale=depth_scale, **overrides))
    change_times = sorted(entry.ground_truth_changed for entry in Cache(cached_config.cache).list_entries())
    assert list(map(bool, change_times)) == [False, False, is_changed]


@pytest.mark.parametrize("overrides", [{}, {"every": 7}, {"limit": 3, "backbone": "other"}])
@pytest.mark.parametrize(("depth_scale", "is_changed"), [(500, True), (1000, False)])
def test_ground_truth_is_compared_with_a_removed_data_set(cached_config, overrides, depth_scale, is_changed):
    (heads_directory := cached_config.cache / "heads/run").mkdir(parents=True)
    (heads_directory / "heads.json").write_text("{}")
    assert run_cli("remove", "--cache", cached_config.cache, "--dataset", "rooms", "--yes").exit_code == 0
    extract(replace(cached_config, views=0, depth_scale=depth_scale, **overrides))
    assert bool(get_change_time(cached_config)) == is_changed and not (cached_config.cache / "removed").exists()


@pytest.mark.parametrize(("depth_scale", "is_changed"), [(1000, True), (2000, False)])
def test_rewritten_depth_files_count_as_changed_only_if_the_metres_differ(cached_config, depth_scale, is_changed):
    for i in range(20):
        edit_png(get_frame_path(cached_config, i, directory="depth"), lambda depth: depth * 2)
    extract(replace(cached_config, split="train", depth_scale=depth_scale, views=0))
    assert bool(get_change_time(cached_config)) == is_changed


def test_another_backbone_or_preprocessing_is_stored_separately(cached_config, expected):
    cache, config = Cache(cached_config.cache), replace(cached_config, split="test")
    first = cache.list_entries()[0]
    for overrides in {"backbone": "other"}, {"input_size": (28, 42)}, {"keep_border": True}:
        assert count_new_rows(config, **overrides) == (4, 0, 0)
    assert len(cache.list_entries()) == 5
    np.testing.assert_equal(read_split(cache.open(first)), expected["test"])


def test_a_requested_precision_is_used_and_recorded(cached_config):
    assert count_new_rows(cached_config, split="test", precision="bfloat16") == (4, 0, 0)
    assert count_new_rows(cached_config, split="test") == (0, 0, 0)
    assert open_splits(cached_config.cache)["test"].precision == "bfloat16"


def test_an_outdated_split_is_refused_with_a_working_command(cached_config, tmp_path, monkeypatch):
    config = replace(cached_config, split="test", input_size=(28, 42), keep_border=True, cache=tmp_path / "a b")
    extract(config)
    (first,) = Cache(config.cache).list_entries()
    edit_png(get_frame_path(config, 1, "test", "depth"), lambda values: values + 9)
    extract(replace(config, text_encoder="other"))
    with pytest.raises(DepthcalError, match="have changed since") as error:
        Cache(config.cache).open(first)
    monkeypatch.chdir(config.root)
    assert "nothing to compute" in run_cli(*shlex.split(str(error.value).split("`")[1])[1:]).stdout
    assert len(Cache(config.cache).list_entries()) == 2 and not verify_cache(config.cache).errors


def test_a_limited_run_is_marked_and_its_rows_are_reused(config, expected):
    assert count_new_rows(config, limit=5)[:2] == (9, 5)
    splits = open_splits(config.cache)
    assert splits["train"].limited and not splits["test"].limited
    assert count_new_rows(config)[:2] == (15, 15)
    assert count_new_rows(config, limit=2, views=4) == (0, 0, 0)
    assert not open_splits(config.cache)["train"].limited
    assert_cache_equal(config.cache, expected)


def test_an_encoder_whose_output_changed_is_refused(cached_config, monkeypatch):
    edit_captions(cached_config.root, lambda known: known["train/rgb/0005.png"].append("A new caption."))
    monkeypatch.setattr(StubTextEncoder, "embed_probe", lambda self: -np.ones(8, np.float32))
    with pytest.raises(DepthcalError, match="no longer computes"):
        extract(cached_config)


def test_omitted_options_of_the_previous_run_are_named(cached_config, caplog):
    extract(replace(cached_config, caption="A hall."))
    assert "previous extract" not in caplog.text
    with pytest.raises(DepthcalError, match="--depth-scale"):
        extract(replace(cached_config, depth_scale=None))
    assert "previous extract of rooms had `--caption 'A hall.' --depth-scale 1000.0`" in caplog.text
    caplog.clear()
    extract(replace(cached_config, depth_scale=None, split_file=cached_config.manifests / "rooms-train.jsonl"))
    assert "previous extract" not in caplog.text


def test_corrected_depth_scale_states_the_consequence_for_each_split(cached_config, caplog):
    extract(replace(cached_config, depth_scale=500))
    assert "rooms/train has changed. Heads trained" in caplog.text
    assert "rooms/test has changed. Earlier scores" in caplog.text
