"""`extract` with the real model classes."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from depthcal.extract import ExtractConfig, extract
from depthcal.frozen.backbones import load_backbone
from depthcal.frozen.text import load_text_encoder
from tests.extract.helpers import format_arguments, generate_frame
from tests.store.helpers import open_splits, read_files

pytestmark = pytest.mark.integration


def test_the_cache_contains_the_outputs_of_the_loaded_models(model_config):
    splits, i = open_splits(model_config.cache), 11
    backbone = load_backbone(model_config.backbone, device="cpu")
    output = backbone.run([generate_frame(i)[0]])
    np.testing.assert_allclose(splits["train"].read_maps(i)[0], output.y[0], rtol=2e-3)
    for name in "train", "train views":
        features = backbone.run([splits[name].read_image(i)]).features
        assert set(features) == set(splits[name].feature_names)
        for feature, values in features.items():
            np.testing.assert_allclose(splits[name].read_features(feature)[i], values[0], rtol=1e-3, atol=1e-4)
    rows, offsets = splits["train"].get_caption_rows()
    embeddings = load_text_encoder(str(model_config.text_encoder), device="cpu").encode(["Room 11.", "A room."])[0]
    np.testing.assert_allclose(splits["train"].read_embeddings()[rows[offsets[i] :][:2]], embeddings, atol=1e-3)


def test_a_rerun_writes_nothing_and_imports_no_model_library(model_config):
    code = "import sys; from depthcal.commands import main; main(standalone_mode=False); print(*sys.modules)"
    before = {path: path.stat().st_mtime_ns for path in model_config.cache.rglob("*")}
    arguments = format_arguments(replace(model_config, backbone=None, text_encoder=None))
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    assert "nothing to compute" in result.stdout
    assert f"Using the cache's backbone, {model_config.backbone}" in result.stderr
    assert not {"torch", "transformers", "zarr", "dask", "numba"} & set(result.stdout.split())
    assert before == {path: path.stat().st_mtime_ns for path in model_config.cache.rglob("*")}


@pytest.mark.parametrize(("dataset", "window"), [("nyu", (480, 640)), ("kitti", (352, 1216))])
def test_real_frames(samples, model_config, tmp_path, dataset, window):
    directories = {"cache": tmp_path / "cache", "manifests": tmp_path / "manifests"}
    models = {"backbone": "starter", "text_encoder": model_config.text_encoder}
    extract(ExtractConfig(dataset, samples / dataset, split="train", limit=2, views=1, **directories, **models))
    splits = open_splits(tmp_path / "cache")
    y, depth = splits["train"].read_maps(0)
    assert y.shape == depth.values.shape == window
    assert (splits["train"].oracle[:, 0] > 0).all() and (splits["train views"].valid_pixels > 100).all()
    for directory, max_bytes in ("maps", 1.2e6 if dataset == "kitti" else 0.6e6), ("views", 0.05e6):
        assert sum(map(len, read_files(tmp_path / "cache" / directory).values())) / 2 <= max_bytes
