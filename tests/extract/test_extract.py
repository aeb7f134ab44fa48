"""What a run writes to the cache, and what it reports."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from depthcal.errors import DepthcalError
from depthcal.extract import extract, worker
from depthcal.store import Cache, verify_cache
from tests.extract.helpers import (
    SIZE,
    edit_captions,
    edit_png,
    format_arguments,
    generate_frame,
    get_frame_path,
    read_png,
    run_cli,
    write_frame,
)
from tests.extract.stubs import StubBackbone, StubTextEncoder
from tests.store.helpers import assert_cache_equal, open_splits, read_files


def test_the_cache_contains_the_model_outputs_and_the_ground_truth(reference):
    split, i = open_splits(reference.cache)["train"], 11
    image, stored_depth = generate_frame(i)
    y, depth = split.read_maps(i)
    np.testing.assert_array_equal(y, (image[..., 0] / 64).astype(np.float16), strict=True)
    np.testing.assert_array_equal(depth.values, stored_depth, strict=True)
    np.testing.assert_array_equal(split.read_image(i), image)
    np.testing.assert_allclose(split.read_features("fusion")[i], image.mean((0, 1)), rtol=1e-5)
    assert (depth.per_metre, split.focals[i], split.valid_pixels[i]) == (1000, 40, 36 * 48)
    assert split.depth_is_integer and split.relative_focals[i] == pytest.approx(40 / 36)
    assert split.read_features("aspect")[i] == pytest.approx([48 / 36])

    least_squares = np.polyfit(y.ravel().astype(float), 1000 / stored_depth.ravel(), 1)
    np.testing.assert_allclose(split.oracle[i], least_squares, rtol=1e-6)
    cell_y, metres, weights = split.read_sketches()[:, i]
    means = [y.mean(dtype=float), stored_depth.mean() / 1000]
    np.testing.assert_allclose([cell_y @ weights, metres @ weights], means, 1e-5)

    assert (split.images[i], split.read_captions(i)) == ("train/rgb/0011.png", ("Room 11.", "A room."))
    rows, offsets = split.get_caption_rows()
    embeddings = StubTextEncoder("").encode(["Room 11.", "A room."])[0]
    np.testing.assert_allclose(split.read_embeddings()[rows[offsets[i] : offsets[i + 1]]], embeddings, atol=1e-3)
    assert len((reference.manifests / "rooms-train.jsonl").read_text().splitlines()) == 20


def test_each_image_and_each_distinct_caption_is_computed_once(config, monkeypatch, caplog):
    images, captions, bars, run, encode = [], [], {}, StubBackbone.run, StubTextEncoder.encode
    monkeypatch.setattr(StubBackbone, "run", lambda self, batch, **kw: images.extend(batch) or run(self, batch, **kw))
    monkeypatch.setattr(StubTextEncoder, "encode", lambda self, texts: captions.extend(texts) or encode(self, texts))
    thread_count = torch.get_num_threads()
    result = extract(config, lambda label, done, total: bars.update({label: (done, total)}))
    assert (len(images), len(captions)) == (24 + 20, 25)
    assert (result.new_frames, result.new_views, result.new_captions) == (24, 20, 25)
    assert open_splits(config.cache)["train"].embedding_shape == (21, 8)
    assert bars == {"Extracting rooms": (24, 24), "Extracting views of rooms": (20, 20), "Embedding captions": (25, 25)}
    assert torch.get_num_threads() == thread_count
    estimate = float(re.search(r"Extracting rooms: an estimated ([\d.]+) kB", caplog.text)[1]) * 1e3
    assert estimate == pytest.approx(sum(map(len, read_files(config.cache / "maps").values())), rel=0.4)


def test_the_gpu_pipeline_writes_the_same_arrays(config, expected, monkeypatch):
    """Its batches, thread counts and codec, with the stub backbone."""
    batch_sizes, run = [], StubBackbone.run
    monkeypatch.setattr(StubBackbone, "run", lambda self, x, **kw: batch_sizes.append(len(x)) or run(self, x, **kw))
    monkeypatch.setattr(worker, "select_device", lambda device: torch.device("cuda"))
    monkeypatch.setattr(worker, "select_precision", lambda *arguments: "float32")
    monkeypatch.setattr(worker, "get_batch_size", lambda device: 3)
    extract(config)
    assert_cache_equal(config.cache, expected)
    assert max(batch_sizes) == 3


@pytest.mark.parametrize(("gigabytes", "batch_size"), [(2, 1), (8, 2), (24, 6), (80, 8)])
def test_the_batch_size_fits_the_gpu_memory(monkeypatch, gigabytes, batch_size):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes << 30))
    assert worker.get_batch_size(torch.device("cuda")) == batch_size


def test_sizes_may_differ_and_frames_without_depth_are_counted(cached_config):
    write_frame(cached_config.root, "0003a.png", generate_frame(50, (50, 31))[0], np.zeros((50, 31), np.uint16))
    summary = extract(replace(cached_config, focal=None)).splits[0]
    assert (summary.frames, summary.empty, summary.views) == (21, 1, 21)
    splits = open_splits(cached_config.cache)
    i = splits["train"].images.index("train/rgb/0003a.png")
    assert splits["train"].read_maps(i)[0].shape == (50, 31) and splits["train"].read_maps(i - 1)[0].shape == SIZE
    for split in splits["train"], splits["train views"]:
        assert split.valid_pixels[i] == 0 and np.isnan(split.oracle[i]).all() and not split.read_sketches()[:, i].any()
        assert len(split.read_training_pixels(i)[0]) == 0


def test_low_resolution_depth_is_used_as_stored(config, expected):
    for i in range(20):
        edit_png(get_frame_path(config, i, directory="depth"), lambda depth: depth[1::3, 1::3])
    extract(config)
    splits, i = open_splits(config.cache), 5
    y, depth = splits["train"].read_maps(i)
    np.testing.assert_array_equal(depth.values, generate_frame(i)[1][1::3, 1::3])
    np.testing.assert_allclose(y, expected["train"]["y"][i][1::3, 1::3], atol=0.03)
    np.testing.assert_allclose(splits["train"].read_window_y(i), expected["train"]["y"][i], atol=0.12)
    assert len(splits["train"].read_training_pixels(i)[0]) == splits["train"].valid_pixels[i] == 12 * 16
    for name in "train", "train views":  # geometry stays in image pixels
        np.testing.assert_array_equal(splits[name].windows, expected[name]["windows"])
        np.testing.assert_allclose(splits[name].oracle, expected[name]["oracle"], atol=0.005)
    assert splits["train"].relative_focals[i] == pytest.approx(40 / 36)


def test_a_group_with_disparity_as_depth_is_refused(config):
    """The frames are flipped so that only the backbone, and no assumption about the ground, can detect it."""
    for i in range(4):
        edit_png(get_frame_path(config, i, "test"), np.flipud)
        edit_png(get_frame_path(config, i, "test", "depth"), lambda depth: np.flipud(8e6 / depth).astype(np.uint16))
    with pytest.raises(DepthcalError, match=r"4 of the 4 frames .* test/depth/0000.png.*disparity"):
        extract(config)
    assert not list(config.cache.glob("splits/rooms/test/*/index.json"))


def test_every_and_caption_select_frames_and_are_in_the_repair_command(config):
    assert run_cli(*format_arguments(config), "--every", 5, "--caption", "A lab.").exit_code == 0
    split = open_splits(config.cache)["train"]
    assert split.images == [f"train/rgb/{i:04d}.png" for i in (0, 5, 10, 15)] and split.read_captions(3) == ("A lab.",)
    assert re.search(r"--caption 'A lab.' .*--every 5 --views 1", split.entry.format_command("cache"))


def test_truncated_captions_are_counted(cached_config):
    edit_captions(cached_config.root, lambda known: known["test/rgb/0001.png"].append("word " * 60))
    assert [(split.captions, split.cut) for split in extract(cached_config).splits] == [(40, 0), (9, 1)]


def test_unreadable_frames_are_listed_and_their_split_is_refused_until_they_are_fixed(config, expected):
    paths = get_frame_path(config, 2), get_frame_path(config, 13, directory="depth")
    originals = [path.read_bytes() for path in paths]
    for path, data in zip(paths, originals, strict=True):
        path.write_bytes(data[: len(data) // 2])
    result = run_cli(*format_arguments(config))
    assert result.exit_code == 1 and all(str(path) in result.stderr for path in paths)
    cache = Cache(config.cache)
    test, train = cache.list_entries()
    assert len(cache.open(test)) == 4
    with pytest.raises(DepthcalError, match=r"lacks 2 of its 20 frames.*0002.*depthcal extract"):
        cache.open(train)
    assert len(verify_cache(config.cache).errors) == 1
    with pytest.raises(DepthcalError, match="2 of 24"):
        extract(config)
    for path, data in zip(paths, originals, strict=True):
        path.write_bytes(data)
    assert extract(config).new_frames == 2
    assert_cache_equal(config.cache, expected)


@pytest.mark.parametrize("value", [70_000.0, -70_000.0, np.nan, np.inf])
def test_values_that_are_not_finite_in_float16_are_never_stored(config, monkeypatch, value):
    def run_with_outlier(self, images, run=StubBackbone.run, **keywords):
        output = run(self, images, **keywords)
        output.y[0, 5, 5] = torch.tensor(value)
        return output

    monkeypatch.setattr(StubBackbone, "run", run_with_outlier)
    with pytest.raises(DepthcalError, match=r"0000.png: .* float16 cannot represent"):
        extract(replace(config, limit=1))
    assert not (config.cache / "maps").exists() and not (config.cache / "views").exists()


def test_a_backbone_error_stops_the_run_with_one_message(config, monkeypatch):
    def raise_out_of_memory(self, images, **keywords):
        raise DepthcalError("It ran out of memory.")

    monkeypatch.setattr(StubBackbone, "run", raise_out_of_memory)
    result = run_cli(*format_arguments(config))
    assert result.exit_code == 1 and result.stderr.count("ran out of memory") == 1 and "omitted" not in result.stderr


def test_an_image_in_train_and_test_is_reported_under_any_name_and_encoding(cached_config, caplog):
    extract(cached_config)
    assert "also in train" not in caplog.text
    edit_png(get_frame_path(cached_config, 2, "test"), lambda _: read_png(get_frame_path(cached_config, 7)))
    with get_frame_path(cached_config, 2, "test").open("ab") as file:
        file.write(b"trailing bytes")
    extract(replace(cached_config, split="test"))
    assert "test/rgb/0002.png has the same pixels as train/rgb/0007.png" in caplog.text


@pytest.mark.parametrize("name", ["notes.txt", "zarr.json", "splits/train.txt"])
def test_a_directory_that_is_not_a_cache_is_not_modified(config, name):
    (config.cache / name).parent.mkdir(parents=True)
    (config.cache / name).write_text('{"zarr_format": 3, "node_type": "group", "attributes": {}}')
    before = read_files(config.cache)
    with pytest.raises(DepthcalError, match="not a depthcal cache"):
        extract(config)
    with pytest.raises(DepthcalError, match="is a file"):
        extract(replace(config, cache=config.cache / name))
    assert read_files(config.cache) == before


def test_a_readme_and_heads_are_not_modified(config):
    config.cache.mkdir()
    (config.cache / "README.md").write_text("text")
    extract(replace(config, limit=1))
    shutil.copytree(config.root / "test", config.cache / "heads/first")
    extract(replace(config, limit=2))
    assert not verify_cache(config.cache).errors and (config.cache / "README.md").read_text() == "text"
    assert read_files(config.cache / "heads/first") == read_files(config.root / "test")


def test_ds_store_files_are_ignored(cached_config, expected):
    for directory in [cached_config.cache, *filter(Path.is_dir, cached_config.cache.rglob("*"))]:
        (directory / ".DS_Store").write_text("view options")
    assert_cache_equal(cached_config.cache, expected)
    assert not verify_cache(cached_config.cache).errors
    assert extract(cached_config).new_frames == 0


@pytest.mark.parametrize("option", ["split_file", "captions"])
def test_an_input_manifest_is_not_overwritten(reference, config, option):
    manifest = shutil.copytree(reference.manifests, config.manifests) / "rooms-train.jsonl"
    manifest.write_text(text := "# Edited.\n" + manifest.read_text())
    extract(replace(config, split="train", limit=2, **{option: manifest}))
    assert manifest.read_text() == text


def test_an_input_size_from_the_cache_is_logged(config, caplog):
    extract(replace(config, limit=1, input_size=(28, 70)))
    extract(replace(config, dataset="other", limit=1, backbone=None))
    assert re.search(r"Using the cache's backbone, .* at 28x70\.", caplog.text)


def test_a_newer_format_is_refused(cached_config):
    marker = cached_config.cache / "zarr.json"
    marker.write_text(marker.read_text().replace('"depthcal_format":1', '"depthcal_format":2'))
    before = read_files(cached_config.cache)
    for open_cache in Cache, verify_cache, lambda _: extract(cached_config):
        with pytest.raises(DepthcalError, match="has format 2, and this release reads format 1"):
            open_cache(cached_config.cache)
    assert read_files(cached_config.cache) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input-size", "big"], "such as 518"),
        (["--workers", "0"], "at least 1"),
        (["--workers", "2", "--scheduler", "x"], "not both"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--device", "cuda:99", "--workers", "2"], "cuda:99"),
        (["--preset", "paper"], "Unknown preset"),
        (["--cache", "nonsense://x"], "Cannot use nonsense://x as a cache"),
        (["--views", "-1"], "from 0 to 100"),
        (["--views", "101"], "from 0 to 100"),
        (["--features", "clip.npz"], "expected NAME=PATH"),
        (["--features", "pyramid=clip.npz"], "cannot name a feature"),
        (["--features", "a/b=clip.npz"], "cannot name a feature"),
        (["--features", "clip=missing.npz"], "No such file"),
        (["--relative-depth", "missing"], "is not a directory"),
    ],
)
def test_an_invalid_option_is_refused_before_a_split_is_started(reference, stub_models, tmp_path, arguments, message):
    config = replace(reference, cache=tmp_path / "cache", manifests=tmp_path)
    result = run_cli(*format_arguments(config), *arguments)
    assert result.exit_code and message in result.stderr
    assert not (config.cache / "splits").exists()
