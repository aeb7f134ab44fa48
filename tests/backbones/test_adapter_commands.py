"""Models of the transformers adapter in extract, train-heads, evaluate and predict."""

import numpy as np
import pytest

import depthcal
from tests.backbones.images import make_image
from tests.extract.helpers import write_dataset
from tests.tiny import write_adapted_backbone
from tests.tiny_text import write_tiny_text_encoder


@pytest.mark.integration
@pytest.mark.parametrize("name", ["glpn", "depth_pro"])
def test_adapted_model_runs_in_all_stages(tmp_path, name):
    cache, backbone = tmp_path / "cache", write_adapted_backbone(tmp_path / name, name)
    depthcal.extract_dataset(
        depthcal.ExtractConfig(
            "rooms",
            root=write_dataset(tmp_path / "data"),
            depth_scale=1000,
            backbone=backbone,
            text_encoder=write_tiny_text_encoder(tmp_path / "text"),
            cache=cache,
            manifests=tmp_path / "manifests",
            views=1,
        )
    )
    depthcal.train_heads(depthcal.TrainConfig(cache, epochs=2, overrides={"min_steps": 20}))
    [result] = depthcal.evaluate_heads(depthcal.EvaluateConfig(cache))
    assert len(result.images) == 4 and np.isfinite(result.tables["heads"][:, 0]).all()

    prediction = depthcal.load(cache=cache)(make_image(70, 90), "A room.")
    assert prediction.models["backbone"]["source"] == str(backbone)
    assert prediction.depth.shape == (70, 90) and (prediction.depth > 0).all()
