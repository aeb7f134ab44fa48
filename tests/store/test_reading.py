"""A split and its parts, on a generated cache."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from depthcal.errors import DepthcalError
from depthcal.store import Cache, verify_cache
from depthcal.store.filesystem import Storage
from tests.generated import generate_cache
from tests.store.helpers import assert_cache_equal, open_splits, read_cache, read_split


@pytest.fixture(scope="module")
def large_cache(tmp_path_factory):
    """More frames than one page lists, and more captions than one shard holds."""
    url = tmp_path_factory.mktemp("large_cache")
    generate_cache(url, frames=1100, map_size=(6, 8), captions=4, features={"pyramid": 5})
    return url


@pytest.mark.parametrize("size", [1024, 700])
def test_parts_concatenate_to_the_whole_split(large_cache, size):
    split = open_splits(large_cache)["train"]
    whole, parts = read_split(split), [read_split(part) for part in split.iterate_parts(size)]
    assert [len(part) for part in split.iterate_parts(5000)] == [1100]
    assert whole["images"] == [f"train/rgb/{i:07d}.png" for i in range(1100)]
    assert whole["captions"][1050][2].startswith("Caption 2 of generated train frame 1050,")
    for name in "images", "oracle", "y", "depth", "captions", "embeddings", "image_hashes":
        np.testing.assert_array_equal(np.concatenate([part[name] for part in parts]), whole[name])
    np.testing.assert_array_equal(np.hstack([part["sketches"] for part in parts]), whole["sketches"])
    assert len({part.digest for part in split.iterate_parts(size)}) == len(parts)


def test_a_part_reads_only_its_own_files(large_cache, monkeypatch):
    *_, last = open_splits(large_cache)["train"].iterate_parts()
    read, paths = Storage.read, set()
    monkeypatch.setattr(Storage, "read", lambda self, path, *span: paths.add(path) or read(self, path, *span))
    read_split(last)
    assert len({path.split("/")[3] for path in paths if path.startswith("maps/")}) == 2  # 76 frames, 64 to a shard
    assert sum(path.startswith("pages/") for path in paths) == 2  # its frames and its captions


def test_arrays_are_loaded_into_the_callers_memory(large_cache):
    split = open_splits(large_cache)["train"]
    text, sketches = np.empty(split.embedding_shape, np.float16), np.empty((3, 1200, 1024), np.float32)
    assert split.read_embeddings(out=text) is text and text.shape == (4400, 32)
    split.read_sketches(out=sketches[:, 100:])
    np.testing.assert_array_equal(text, split.read_embeddings())
    np.testing.assert_array_equal(sketches[:, 100:], split.read_sketches())


def test_a_split_is_thread_safe(large_cache):
    order, split = np.random.default_rng(0).permutation(1100)[:200], open_splits(large_cache)["train"]
    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(lambda i: (split.read_maps(i)[0], split.read_captions(i)), order))
    np.testing.assert_equal(concurrent_results, [(split.read_maps(i)[0], split.read_captions(i)) for i in order])


def test_generated_features_predict_the_calibration(large_cache):
    split = open_splits(large_cache)["train"]
    x, log_alpha = np.c_[split.read_features("pyramid"), np.ones(len(split))], np.log(split.oracle[:, 0])
    weights = np.linalg.lstsq(x[:800], log_alpha[:800])[0]
    assert np.var(x[800:] @ weights - log_alpha[800:]) < 0.4 * np.var(log_alpha[800:])


def test_a_moved_cache_reads_the_same(tmp_path):
    generate_cache(tmp_path / "old", frames=5)
    expected, digest = read_cache(tmp_path / "old"), open_splits(tmp_path / "old")["train"].digest
    moved = shutil.move(tmp_path / "old", tmp_path / "né [1] *")
    assert_cache_equal(moved, expected)
    assert open_splits(moved)["train"].digest == digest and not verify_cache(moved).errors


@pytest.mark.parametrize("read", [Cache, verify_cache])
def test_a_mistyped_path_gives_the_command_and_creates_nothing(tmp_path, read):
    with pytest.raises(DepthcalError, match=r"no cache at .*cahce.*depthcal extract"):
        read(tmp_path / "cahce")
    assert not list(tmp_path.iterdir())


def test_the_example_in_the_docs_reads_a_cache_with_zarr_alone(tmp_path, monkeypatch):
    generate_cache(tmp_path / "cache", frames=70, dataset="mycam")
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/cache.md").read_text(), re.S)[1]
    assert "depthcal" not in code
    exec(code, variables := {})
    split = open_splits("cache")["train"]
    y, depth = split.read_maps(69)
    assert (variables["image"], tuple(variables["captions"])) == (split.images[69], split.read_captions(69))
    np.testing.assert_array_equal(variables["y"], y)
    np.testing.assert_array_equal(variables["metres"], depth.values / 1000)
    np.testing.assert_array_equal(variables["pyramid"], split.read_features("pyramid")[69])
    np.testing.assert_array_equal(variables["embeddings"], split.read_embeddings()[split.get_caption_rows()[0][-3:]])
