"""Evaluation of ground truth that is stored below the image resolution."""

import numpy as np
import pytest
from PIL import Image

from depthcal.demo.scenes import render_dataset
from depthcal.evaluate import EvaluateConfig, evaluate_heads
from depthcal.extract import ExtractConfig, extract
from depthcal.train import TrainConfig, train_heads
from tests.tiny import write_tiny_backbone
from tests.tiny_text import write_tiny_text_encoder


@pytest.mark.integration
def test_scores_use_the_stored_pixels_and_saved_depth_has_the_image_size(tmp_path):
    root, cache = render_dataset(tmp_path / "rooms", "rooms", 4, 1, (48, 64)), tmp_path / "cache"
    for path in root.glob("*/depth/*.png"):
        Image.fromarray(np.asarray(Image.open(path))[1::2, 1::2]).save(path)
    models = {
        "backbone": write_tiny_backbone(tmp_path / "backbone"),
        "text_encoder": write_tiny_text_encoder(tmp_path / "text"),
    }
    extract(ExtractConfig("rooms", root, cache=cache, manifests=tmp_path, views=0, **models))
    heads = train_heads(TrainConfig(cache, recipe="paper", epochs=1))
    (result,) = evaluate_heads(EvaluateConfig(cache, heads, save_depth=tmp_path / "depth"))

    truth = np.asarray(Image.open(next(root.glob("test/depth/*.png")))) / 1000
    saved = np.load(next(tmp_path.glob("depth/**/*.npy")))
    assert saved.shape == (48, 64)
    assert result.get_column("heads", "valid_pixels").tolist() == [np.count_nonzero(truth)]
    downsampled, valid = saved.reshape(24, 2, 32, 2).mean((1, 3)), truth > 0
    expected = np.mean(abs(downsampled - truth)[valid] / truth[valid])
    assert result.methods["heads"]["abs_rel"] == pytest.approx(expected, rel=0.1)  # saved depth is interpolated
